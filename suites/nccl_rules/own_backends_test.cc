// Backends that the program makes itself: NCCL-on-CPU, and a stand-in for real
// NCCL on a machine without a GPU.

#include <unistd.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "suites/nccl_rules/programs.h"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"

namespace lockstep::nccl_rules {
namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

World Unconnected(int size) {
  return World(size).NoGroup().Timeout(absl::Seconds(20));
}

RULE(AnOwnNcclOnCpuIsChecked, Unconnected(3), kDeadlock,
     "ranks 1-2 will hang on NCCL", "in group \"pair\" of ranks 1-2") {
  if (Rank() == 0) return;
  const int member = 2 - Rank();
  const BackendPtr backend =
      MakeNcclOnCpu(Store(), member, 2, {.name = "pair"});
  Tensors out = {at::full({2}, Rank())};
  Tensors in = {at::full({2}, 0)};
  if (!Faulty()) backend->startCoalescing();
  backend->recv(in, 1 - member, 0);
  const WorkPtr last = backend->send(out, 1 - member, 0);
  (Faulty() ? last : backend->endCoalescing())->wait();
  EXPECT_EQ(First(in[0]), 3 - Rank());
}

DIST_TEST(AnOwnNcclOnCpu, NeedsAStoreAndARankInItsGroup, Unconnected(1)) {
  EXPECT_THROW(MakeNcclOnCpu(Store(), 1, 1), std::invalid_argument);
  EXPECT_THROW(MakeNcclOnCpu(nullptr, 0, 1), std::invalid_argument);
}

DIST_TEST(AnOwnNcclOnCpu, CanBeSplit, Unconnected(3)) {
  const BackendPtr part =
      MakeNcclOnCpu(Store(), Rank(), 3)
          ->split(c10::make_intrusive<c10d::PrefixStore>("part", Store()),
                  {0, 2}, nullptr);
  ASSERT_EQ(part == nullptr, Rank() == 1);
  if (!part) return;
  Tensors sum = {at::full({1}, Rank() + 1)};
  part->allreduce(sum)->wait();
  EXPECT_EQ(First(sum[0]), 4);
}

// As on real NCCL, its calls and waits return at once. It moves no data.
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
    return Queue();
  }

 private:
  struct Queued : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
    c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
      auto result =
          c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
      result->markCompleted(static_cast<int64_t>(c10d::WorkResult::TIMEOUT));
      return result;
    }
  };

  static WorkPtr Queue() { return c10::make_intrusive<Queued>(); }

  const std::string name_;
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

// As a rank does that reads a result while its GPU is stuck.
void BlockOnTheDevice() {
  while (true) pause();
}

DIST_TEST(OnRealNccl, ACycleOfWaitsNeedsNoFurtherCall,
          Unconnected(2).FailsWith(kDeadlock,
                                   {"will hang", "ranks 0-1  not yet"})) {
  const GroupPtr groups[] = {StandIn(), StandIn()};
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

}  // namespace
}  // namespace lockstep::nccl_rules
