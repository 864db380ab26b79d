#include "lockstep/launch/launcher.h"

#include <cstdio>
#include <iostream>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "lockstep/groups/internal/connect/membership.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/internal/process/test_bridge.h"
#include "lockstep/launch/internal/job.h"
#include "lockstep/launch/internal/segment_list.h"
#include "lockstep/launch/internal/worker_main.h"

namespace lockstep {
namespace {

constexpr int kMaxRanks = 1024;
constexpr int kLastGpu = 127;

// Stops a function that launches itself before it has filled the machine.
constexpr int kMaxDepth = 3;

[[maybe_unused]] const bool kLinked = [] {
  internal::linked_init_launcher = InitLauncher;
  return true;
}();

template <typename... Parts>
void Require(bool holds, const Parts&... problem) {
  if (!holds)
    throw std::invalid_argument(absl::StrCat("LaunchOptions: ", problem...));
}

void Check(const LaunchOptions& options) {
  Require(options.ranks >= 1 && options.ranks <= kMaxRanks, "ranks is ",
          options.ranks, ", and must be from 1 to ", kMaxRanks);
  Require(options.threads >= 1, "threads is ", options.threads,
          ", and must be at least 1");
  Require(options.timeout > absl::ZeroDuration() &&
              options.group_timeout > absl::ZeroDuration(),
          "a timeout must be positive");
  const std::set<int> gpus(options.gpus.begin(), options.gpus.end());
  Require(gpus.empty() || (std::ssize(options.gpus) == options.ranks &&
                           gpus.size() == options.gpus.size() &&
                           *gpus.begin() >= 0 && *gpus.rbegin() <= kLastGpu),
          "gpus must be empty, or give each of the ", options.ranks,
          " ranks a GPU of its own");
  const Cluster& nodes = options.nodes;
  Require(nodes.rank >= 0 && nodes.rank < nodes.world_size, "nodes.rank is ",
          nodes.rank, " in a world of ", nodes.world_size);
  internal::RequireAvailable(options.start);
}

// Nodes make their launches in one order, so their counts agree.
int64_t CountLaunch(const Cluster& nodes) {
  struct Counts {
    std::mutex mutex;
    std::map<std::tuple<int, int, int>, int64_t> by_place;
  };
  auto& counts = internal::ProcessLocal<Counts>();
  const std::scoped_lock lock(counts.mutex);
  return ++counts.by_place[{nodes.master_port, nodes.world_size, nodes.rank}];
}

}  // namespace

void InitLauncher(int argc, char** argv) {
  internal::TakeControl(argc, argv, internal::RunWorker);
}

Launcher::Launcher(LaunchOptions options) : options_(std::move(options)) {
  Check(options_);
}

namespace internal::inline launch {

Workers::Workers(const LaunchOptions& options, const WorkerCall& call) {
  // First, as a launch that fails on one node counts on the others.
  const int64_t meeting = CountLaunch(options.nodes);
  OrThrow(CheckMayStart(options.start));
  if (LaunchDepth() >= kMaxDepth) {
    throw std::logic_error(
        absl::StrCat("launches are nested more than ", kMaxDepth,
                     " deep. Does a function launch itself?"));
  }
  std::error_code ignored;
  Order order{.options = options,
              .depth = LaunchDepth() + 1,
              .meeting = meeting,
              .working_dir = std::filesystem::current_path(ignored),
              .variables = ProcessVariables(),
              .call = call};
  if (options.start != StartMethod::kFork) order.snapshot = Snapshot::Capture();
  // Before a server is forked, which would keep the tensors' old memory.
  MoveToSharedMemory(call.arguments);
  // What we have printed comes before what the workers print.
  std::cout.flush();
  std::fflush(nullptr);

  job_ = std::make_unique<Job>(
      Job::Options{.method = options.start,
                   .workers = options.ranks,
                   .first_rank = options.nodes.rank * options.ranks,
                   .whole_world = options.nodes.world_size == 1,
                   .timeout = options.timeout},
      RunWorker);
  order.dir = job_->dir();
  if (options.nodes.world_size == 1) {
    order.options.nodes = {.master_port = job_->ReservePort()};
  } else if (options.nodes.rank == 0) {
    HostStore(options.nodes);
  }
  job_->Start(Pack(Encode(order)));
}

Workers::Workers(Workers&&) noexcept = default;
Workers& Workers::operator=(Workers&&) noexcept = default;
Workers::~Workers() = default;

void Workers::Kill(int signal) const { job_->Kill(signal); }

std::vector<Encoded> Workers::Wait() {
  std::vector<Encoded> results;
  for (SegmentList& segment_list : job_->Wait())
    results.push_back(Unpack(std::move(segment_list)));
  return results;
}

const std::filesystem::path& Workers::dir() const { return job_->dir(); }

}  // namespace internal::inline launch
}  // namespace lockstep
