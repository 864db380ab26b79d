// The tests that the benchmark times. Some fail on purpose. peers.py has the
// same ones in other harnesses.

#include "tools/benchmark/workloads.h"

#include <pthread.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "lockstep/internal/base/kernel_hints.h"
#include "lockstep/launch/launcher.h"
#include "lockstep/parallel/ddp.h"
#include "lockstep/torch.h"
#include "torch/nn/modules/activation.h"
#include "torch/nn/modules/container/sequential.h"
#include "torch/nn/modules/linear.h"
#include "torch/nn/modules/normalization.h"
#include "torch/optim/sgd.h"

namespace lockstep::benchmark {
namespace {

void SumOverRanks() {
  std::vector<at::Tensor> values = {at::ones({4})};
  Group()->allreduce(values)->wait();
  EXPECT_THAT(values[0], TensorNear(at::full({4}, 1.0 * WorldSize())));
}

WORKLOAD(On2);
DIST_TEST_P(On2, Case, World(2)) { SumOverRanks(); }
WORKLOAD(OnNccl2);
DIST_TEST_P(OnNccl2, Case, World(2).Backends(Backend::kNcclOnCpu)) {
  SumOverRanks();
}
WORKLOAD(On8);
DIST_TEST_P(On8, Case, World(8)) { SumOverRanks(); }
WORKLOAD(On64);
DIST_TEST_P(On64, Case, World(64)) { SumOverRanks(); }

WORKLOAD(Fork2);
TEST_P(Fork2, Case) { ForkAndReap(2); }
// As the fork server does.
WORKLOAD(PackedFork2);
TEST_P(PackedFork2, Case) {
  if (GetParam() == 0) internal::PackHeapForForks();
  ForkAndReap(2);
}
WORKLOAD(Fork64);
TEST_P(Fork64, Case) { ForkAndReap(64); }

void NoteTimeOf(absl::FunctionRef<void()> work) {
  Sync();
  const absl::Time start = absl::Now();
  work();
  NoteFigure(absl::ToDoubleMilliseconds(absl::Now() - start));
}

void TimeAllReduces(int count, int64_t elements) {
  std::vector<at::Tensor> values = {at::zeros({elements})};
  const auto group = Group();
  NoteTimeOf([&] {
    for (int i = 0; i < count; ++i) group->allreduce(values)->wait();
  });
}

WORKLOAD(SmallCalls);
DIST_TEST_P(SmallCalls, Case, World(2)) { TimeAllReduces(2000, 4); }
WORKLOAD(LargeCalls);
DIST_TEST_P(LargeCalls, Case, World(2)) { TimeAllReduces(5, 16 << 20); }

// The gradients of these small layers fill four buckets, so calls are in flight
// for most of backward, whose operators the checker must then watch.
WORKLOAD(TrainingStep);
DIST_TEST_P(TrainingStep, Case, World(2)) {
  torch::nn::Sequential layers;
  for (int i = 0; i < 48; ++i) {
    layers->push_back(torch::nn::Linear(32, 32));
    layers->push_back(torch::nn::LayerNorm(torch::nn::LayerNormOptions({32})));
    layers->push_back(torch::nn::GELU());
  }
  DistributedDataParallel ddp(layers, Group(), {.bucket_bytes = 64 << 10});
  torch::optim::SGD optimizer(layers->parameters(), 0.01);
  const at::Tensor rows = at::randn({16, 32});
  const auto step = [&] {
    optimizer.zero_grad();
    at::mse_loss(ddp.forward(rows), rows).backward();
    optimizer.step();
  };
  // DDP arranges its buckets in the second step.
  step();
  step();
  NoteTimeOf([&] {
    for (int i = 0; i < 100; ++i) step();
  });
}

// These have $BENCHMARK_SIZE tensors in flight at once.
int64_t Size() { return std::stol(std::string(Variable("BENCHMARK_SIZE"))); }

WORKLOAD(Slices);
DIST_TEST_P(Slices, Case, World(2)) {
  std::vector<at::Tensor> parts = at::zeros({4 * Size()}).split(4);
  parts.insert(parts.begin(), at::zeros({1 << 18}));
  NoteTimeOf([&] {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (const at::Tensor& part : parts) {
      std::vector<at::Tensor> values = {part};
      works.push_back(Group()->allreduce(values));
    }
    for (const auto& work : works) work->wait();
  });
}

WORKLOAD(Coalesced);
DIST_TEST_P(Coalesced, Case, World(2)) {
  std::vector<at::Tensor> values(Size());
  for (at::Tensor& each : values) each = at::zeros({4});
  NoteTimeOf([&] {
    Group()->allreduce_coalesced(values)->getFuture()->waitAndThrow();
  });
}

// In MiB. `field` is one of those that the file gives in KiB.
void NoteMemory(const char* file, std::string_view field) {
  std::ifstream memory(file);
  for (std::string word; memory >> word && word != field;) {
  }
  double kib = 0;
  ASSERT_TRUE(memory >> kib);
  NoteFigure(kib / 1024);
}

WORKLOAD(KeptWorks);
DIST_TEST_P(KeptWorks, Case, World(2)) {
  std::vector<at::Tensor> values = {at::zeros({1 << 23})};
  std::vector<c10::intrusive_ptr<c10d::Work>> works(30);
  for (auto& work : works) {
    work = Group()->allreduce(values);
    work->wait();
  }
  NoteMemory("/proc/self/status", "VmHWM:");
}

WORKLOAD(Idle);
DIST_TEST_P(Idle, Case, World(2)) {
  SumOverRanks();
  NoteMemory("/proc/self/smaps_rollup", "Pss:");
  Group()->barrier()->wait();
}

WORKLOAD(Skipped);
DIST_TEST_P(Skipped, Case, World(2).RunIf(Standalone())) { SumOverRanks(); }

// Every process that Lockstep starts begins with a fork of this one.
[[maybe_unused]] const bool kCountsForks = [] {
  static int forks = 0;
  const auto count = [] { ++forks; };
  return CasesOf("Skipped") > 0 &&
         pthread_atfork(count, nullptr, nullptr) == 0 &&
         std::atexit([] { NoteFigure(forks); }) == 0;
}();

void LaunchTwo(StartMethod start) {
  const auto sum = [](const Worker& worker, torch::nn::Linear module) {
    std::vector<at::Tensor> values = {module(at::ones({4})).detach()};
    worker.group()->allreduce(values)->wait();
    return values[0].sum().item<double>();
  };
  const auto module = MakePortable<torch::nn::Linear>(4, 4);
  const std::vector<double> sums =
      Launcher({.ranks = 2, .start = start}).Run(sum, module);
  EXPECT_NEAR(sums.at(0),
              2 * module->forward(at::ones({4})).sum().item<double>(), 1e-4);
}

// Plain tests, so that one process makes all launches and keeps its server.
WORKLOAD(ForkServer);
TEST_P(ForkServer, Case) { LaunchTwo(StartMethod::kForkServer); }
WORKLOAD(Spawn);
TEST_P(Spawn, Case) { LaunchTwo(StartMethod::kSpawn); }

WORKLOAD(Deadlock);
DIST_TEST_P(Deadlock, Case, World(2)) {
  std::vector<at::Tensor> values = {at::ones({4})};
  Group()->recv(values, 1 - Rank(), 0)->wait();
}

// In each of the rest, rank 0 waits for a rank 1 that never comes.

WORKLOAD(Assertion);
DIST_TEST_P(Assertion, Case, World(2)) {
  ASSERT_EQ(Rank(), 0);
  SumOverRanks();
}

WORKLOAD(Exception);
DIST_TEST_P(Exception, Case, World(2)) {
  if (Rank() == 1) throw std::runtime_error("on purpose");
  SumOverRanks();
}

WORKLOAD(Mismatch);
DIST_TEST_P(Mismatch, Case, World(2)) {
  if (Rank() == 1) Group()->barrier()->wait();
  SumOverRanks();
}

WORKLOAD(Crash);
DIST_TEST_P(Crash, Case, World(2)) {
  // Inside LibTorch, whose symbols are the slowest to look up.
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (Rank() == 1) at::from_blob(reinterpret_cast<void*>(64), {4}).add(1);
  SumOverRanks();
}

}  // namespace
}  // namespace lockstep::benchmark
