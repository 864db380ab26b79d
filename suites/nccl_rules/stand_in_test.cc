// What the checker does on real NCCL alone. A backend with NCCL's name stands
// in for it, so that these tests need no GPU.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "suites/nccl_rules/programs.h"

namespace lockstep::nccl_rules {
namespace {

void BlockForEver() {
  while (true) pause();
}

// While it lives, the fake driver says that every stream captures a graph.
struct Capture {
  explicit Capture(int graph = 1) {
    setenv("FAKE_CAPTURE", std::to_string(graph).c_str(), /*replace=*/1);
  }
  Capture(const Capture&) = delete;
  ~Capture() { unsetenv("FAKE_CAPTURE"); }

  static bool IsUnderWay() { return std::getenv("FAKE_CAPTURE") != nullptr; }
};

// As on real NCCL, its calls and waits return at once, and it starts a thread
// without a name as it connects. It moves no data.
class OnlyQueues : public c10d::Backend {
 public:
  explicit OnlyQueues(std::string name)
      : Backend(Rank(), WorldSize()), name_(std::move(name)) {}

  // NOLINTNEXTLINE(readability-const-return-type): the base's signature.
  const std::string getBackendName() const override { return name_; }

  WorkPtr send(Tensors& /*tensors*/, int /*to*/, int /*tag*/) override {
    return Queue();
  }
  WorkPtr recv(Tensors& /*tensors*/, int /*from*/, int /*tag*/) override {
    return Queue();
  }
  WorkPtr allreduce(Tensors& /*tensors*/,
                    const c10d::AllreduceOptions& /*options*/) override {
    Connect();
    return Queue();
  }
  void eagerConnectSingleDevice(at::Device /*device*/) override { Connect(); }

 private:
  struct Queued : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
    Tensors result() override { return {}; }
    bool isCompleted() override {
      EXPECT_FALSE(captured || Capture::IsUnderWay())
          << "CUDA would refuse this query";
      return false;
    }
    c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
      auto result =
          c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
      result->markCompleted(static_cast<int64_t>(c10d::WorkResult::TIMEOUT));
      return result;
    }

    const bool captured = Capture::IsUnderWay();
  };

  static WorkPtr Queue() { return c10::make_intrusive<Queued>(); }

  void Connect() {
    if (!std::exchange(connected_, true)) std::thread(BlockForEver).detach();
  }

  const std::string name_;
  bool connected_ = false;
};

GroupPtr StandIn(const std::string& name = "nccl", bool eager = false) {
  const BackendPtr backend =
      Checked(c10::make_intrusive<OnlyQueues>(name), name);
  auto group =
      c10::make_intrusive<c10d::ProcessGroup>(Store(), Rank(), WorldSize());
  group->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::CUSTOM,
                    backend);
  if (eager) backend->eagerConnectSingleDevice(c10::kCPU);
  return WarmUp(group);
}

// A rank blocks like this if it reads a result while its GPU is stuck.
void BlockOnTheDevice() { BlockForEver(); }

DIST_TEST(OnRealNccl, ACycleOfWaitsNeedsNoFurtherCall,
          Unconnected(2).FailsWith(kDeadlock,
                                   {"will hang", "ranks 0-1  yet to make"})) {
  const GroupPtr groups[] = {StandIn(), StandIn("nccl", /*eager=*/true)};
  AllReduce(Filled(1), groups[Rank()])->wait();
  BlockOnTheDevice();
}

DIST_TEST(OnRealNccl, ACallWhosePeerHasFinishedIsADeadlock,
          Unconnected(2).FailsWith(kDeadlock, {"rank 1  finished"})) {
  const GroupPtr group = StandIn();
  if (Rank() == 1) return;
  AllReduce(Filled(1), group)->wait();
  BlockOnTheDevice();
}

DIST_TEST(OnRealNccl, AWaitDoesNotBlockTheHost, Unconnected(2)) {
  const GroupPtr group = StandIn();
  if (Rank() == 0) AllReduce(Filled(1), group)->wait();
  Sync();
  if (Rank() == 1) AllReduce(Filled(1), group)->wait();
}

void ReceiveFirstIn(const GroupPtr& ring) {
  WaitForAll(
      {Receive(Previous(), Filled(0), ring), Send(Next(), Filled(0), ring)});
}

RULE(OnRealNcclOnlyTheActualModeCounts, Unconnected(3), kDeadlock,
     "will hang") {
  ReceiveFirstIn(StandIn("nccl", /*eager=*/Faulty()));
}

RULE(TheNewNcclBackendsAreKnown, Unconnected(3), kDeadlock, "will hang") {
  ReceiveFirstIn(StandIn(Faulty() ? "nccl2" : "nccl-lazy"));
}

DIST_TEST(OnRealNccl, ATimeoutInAFutureResultIsAFailure,
          Unconnected(2).FailsWith(kException, {"says that it timed out"})) {
  AllReduce(Filled(1), StandIn())->getFutureResult()->wait();
}

World WithAFakeDriver() {
  return Unconnected(2).Spawn().Env("LD_PRELOAD",
                                    "framework/runif/libfake_driver.so");
}

RULE(AllRanksCaptureACallOrNone, WithAFakeDriver(), kCollectiveMismatch,
     "whether it is captured in a CUDA graph", "SUM captured") {
  const GroupPtr group = StandIn();
  std::optional<Capture> capture;
  if (Rank() == 0 || !Faulty()) capture.emplace();
  AllReduce(Filled(1), group)->wait();
}

RULE(OnlyACapturedCallLeavesItsBuffersAlone, WithAFakeDriver(), kBufferRace,
     "read an output") {
  const GroupPtr group = StandIn();
  const at::Tensor sum = Filled(1);
  WorkPtr work;
  {
    std::optional<Capture> capture;
    if (!Faulty()) capture.emplace();
    work = AllReduce(sum, group);
  }
  sum.sum();
  work->wait();
}

void Replay(int graph) {
  reinterpret_cast<void (*)(uint64_t)>(dlsym(RTLD_DEFAULT, "FakeLaunchGraph"))(
      graph);
}

RULE(RanksReplayTheSameGraphs, WithAFakeDriver(), kCollectiveMismatch,
     "replayed call 2 in group", "the CUDA graph that is replayed",
     "SUM replay of capture 1", "SUM replay of capture 2",
     "stand_in_test.cc:") {
  const GroupPtr group = StandIn();
  for (const int graph : {1, 2}) {
    const Capture capture(graph);
    AllReduce(Filled(1), group)->wait();
  }
  Replay(1);
  // The device runs the replays later, so they are not compared with this call.
  AllReduce(Filled(1), group)->wait();
  Replay(Faulty() ? 1 + Rank() : 2);
}

RULE(RanksReplayAGraphEquallyOften, WithAFakeDriver(), kDeadlock,
     "replay of capture 1", "rank 1  finished") {
  const GroupPtr group = StandIn();
  {
    const Capture capture;
    AllReduce(Filled(1), group)->wait();
  }
  for (int i = Faulty() && Rank() == 1 ? 2 : 3; i > 0; --i) Replay(1);
}

DIST_TEST(ACallLog, HasTheCallsThatAGraphReplays, WithAFakeDriver()) {
  const GroupPtr group = StandIn();
  {
    const Capture capture;
    AllReduce(Filled(1), group)->wait();
  }
  Replay(1);
  const CallLog log;
  Replay(1);
  Replay(1);
  const auto is_replay = IsCall("allreduce", Filled(1).nbytes());
  EXPECT_THAT(log.calls(), testing::ElementsAre(is_replay, is_replay));
}

RULE(TransfersMayBeInDifferentGraphs, WithAFakeDriver(), kDeadlock, "recv",
     "replay of capture 2", "rank 0  finished") {
  const GroupPtr group = StandIn();
  for (const int graph : {1, 2}) {
    const Capture capture(Rank() == 0 ? graph : 1);
    (Rank() == 0 ? Send(1, Filled(0), group) : Receive(0, Filled(0), group))
        ->wait();
  }
  Replay(1);
  if (Rank() == 0 && !Faulty()) Replay(2);
}

DIST_TEST(AReplayedTransfer, IsNotPairedWithAnOrdinaryOne, WithAFakeDriver()) {
  const GroupPtr group = StandIn();
  const auto transfer = [&] {
    (Rank() == 0 ? Send(1, Filled(0), group) : Receive(0, Filled(0), group))
        ->wait();
  };
  {
    const Capture capture;
    transfer();
  }
  Replay(1);
  if (Rank() == 0)
    reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "cuCtxSynchronize"))();
  transfer();
}

DIST_TEST(ACapture, IsNotInvalidatedByTheChecker, WithAFakeDriver()) {
  const GroupPtr group = StandIn();
  const auto transfer_many = [&] {
    for (int i = 0; i < 70; ++i) {
      if (Rank() == 0) Send(1, Filled(0), group);
      if (Rank() == 1) Receive(0, Filled(0), group)->wait();
    }
  };
  transfer_many();
  {
    const Capture capture;
    transfer_many();
    AllReduce(Filled(1), group)->result();
  }
  transfer_many();
}

}  // namespace
}  // namespace lockstep::nccl_rules
