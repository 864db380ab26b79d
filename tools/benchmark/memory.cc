// Measures each rank's peak memory in training, under DDP and each Sharding.
//
// It counts every byte of every tensor on the CPU, from before the model is
// built: so also gathered units, DDP's buckets and Gloo's copies. It fails
// unless full sharding needs less than half of what DDP does.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "c10/core/CPUAllocator.h"
#include "c10/core/impl/alloc_cpu.h"
#include "lockstep/launch/launcher.h"
#include "lockstep/parallel/ddp.h"
#include "lockstep/parallel/sharded.h"
#include "torch/nn/modules/container/sequential.h"
#include "torch/nn/modules/linear.h"
#include "torch/optim/adam.h"
#include "torch/optim/sgd.h"

namespace {

using lockstep::Sharding;

constexpr int kRanks = 4;
constexpr int kUnits = 8;
constexpr int64_t kWidth = 1824;
constexpr int kSteps = 3;
constexpr double kMegabyte = 1e6;

class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& Get() {
    static absl::NoDestructor<CountingAllocator> allocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t size) override {
    void* const data = c10::alloc_cpu(size);
    const std::scoped_lock lock(mutex_);
    sizes_[data] = size;
    live_ += size;
    peak_ = std::max(peak_, live_);
    return {data, data, Free, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return Free; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  double peak() {
    const std::scoped_lock lock(mutex_);
    return static_cast<double>(peak_);
  }

 private:
  static void Free(void* data) {
    const std::scoped_lock lock(Get().mutex_);
    if (const auto entry = Get().sizes_.extract(data))
      Get().live_ -= entry.mapped();
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, size_t> sizes_;
  size_t live_ = 0;
  size_t peak_ = 0;
};

// Of a line of /proc/self/status.
double ResidentBytes(const std::string& label) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != label;) {
  }
  double kibibytes = 0;
  status >> kibibytes;
  return 1024 * kibibytes;
}

struct Figures {
  double tensors;
  double resident;
  double seconds;  // Of the last step.
  double loss;
};

// No Sharding stands for DDP.
Figures Train(const lockstep::Worker& worker, std::optional<Sharding> sharding,
              bool adam) {
  c10::SetCPUAllocator(&CountingAllocator::Get(), /*priority=*/1);
  const double resident_at_first = ResidentBytes("VmRSS:");
  at::manual_seed(1);
  torch::nn::Sequential model;
  for (int i = 0; i < kUnits; ++i) {
    const torch::nn::Linear layer(kWidth, kWidth);
    sharding ? model->push_back(
                   lockstep::Sharded(layer, worker.group(), {*sharding}))
             : model->push_back(layer);
  }
  std::optional<lockstep::DistributedDataParallel<torch::nn::SequentialImpl>>
      ddp;
  if (!sharding) ddp.emplace(model, worker.group());
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  if (adam) {
    optimizer = std::make_unique<torch::optim::Adam>(model->parameters(), 1e-4);
  } else {
    optimizer = std::make_unique<torch::optim::SGD>(
        model->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  }

  const at::Tensor rows = at::randn({kRanks, 2, kWidth})[worker.rank()];
  Figures figures;
  for (int step = 0; step < kSteps; ++step) {
    const absl::Time start = absl::Now();
    optimizer->zero_grad();
    const at::Tensor loss =
        at::mse_loss(ddp ? ddp->forward(rows) : model->forward(rows), rows);
    loss.backward();
    optimizer->step();
    figures = {CountingAllocator::Get().peak(),
               ResidentBytes("VmHWM:") - resident_at_first,
               absl::ToDoubleSeconds(absl::Now() - start), loss.item<double>()};
  }
  return figures;
}

// Prints a line. The figures are those of the rank with the most.
Figures Measure(std::optional<Sharding> sharding, bool adam) {
  Figures most = {};
  for (const Figures& each :
       lockstep::Launcher({.ranks = kRanks}).Run(Train, sharding, adam)) {
    most = {std::max(most.tensors, each.tensors),
            std::max(most.resident, each.resident),
            std::max(most.seconds, each.seconds),
            std::max(most.loss, each.loss)};
  }
  absl::PrintF("%-5s %-24s %12.0f %13.0f %9.2f %9.5f\n", adam ? "Adam" : "SGD",
               sharding ? c10::str(*sharding) : "DDP", most.tensors / kMegabyte,
               most.resident / kMegabyte, most.seconds, most.loss);
  return most;
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::InitLauncher(argc, argv);
  absl::PrintF(
      "%.0f MB of parameters in %d units, on %d ranks\n%-30s %12s %13s %9s "
      "%9s\n",
      kUnits * (kWidth + 1) * kWidth * sizeof(float) / kMegabyte, kUnits,
      kRanks, "", "tensors (MB)", "resident (MB)", "step (s)", "loss");
  bool met = true;
  for (const bool adam : {false, true}) {
    const Figures ddp = Measure(std::nullopt, adam);
    const Figures full = Measure(Sharding::kFull, adam);
    Measure(Sharding::kGradientsAndOptimizer, adam);
    Measure(Sharding::kNone, adam);
    met = met && full.tensors < ddp.tensors / 2 &&
          full.resident < ddp.resident / 2 &&
          std::abs(full.loss / ddp.loss - 1) < 1e-3;
  }
  if (!met)
    absl::FPrintF(stderr,
                  "Full sharding did not reach DDP's loss with less than half "
                  "of its memory.\n");
  return met ? EXIT_SUCCESS : EXIT_FAILURE;
}
