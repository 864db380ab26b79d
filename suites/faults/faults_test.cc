// Injected faults on real backends, and what the survivors see.

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "lockstep/torch.h"
#include "suites/models/worlds.h"

namespace lockstep {
namespace {

using enum FailureKind;
using Tensors = std::vector<at::Tensor>;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr absl::Duration kWhile = absl::Milliseconds(300);

at::Tensor Sum(const GroupPtr& group = Group()) {
  Tensors values = {at::ones({8}, Device())};
  group->allreduce(values)->wait();
  return values[0];
}

int64_t Differences(const at::Tensor& tensor, double expected) {
  return (tensor != expected).sum().item<int64_t>();
}

void NotePid() { std::ofstream(SharedDir() / "pid") << getpid(); }

bool NotedRankIsFrozen() {
  std::string pid;
  std::ifstream(SharedDir() / "pid") >> pid;
  std::string stat;
  std::getline(std::ifstream("/proc/" + pid + "/stat"), stat);
  return stat.find(") T ") != std::string::npos;
}

DIST_TEST(Kill, FailsTheCallOnEverySurvivor,
          World(2, 3, 4, 6).Inject(Fault::Kill(1, BeforeCall(2)))) {
  EXPECT_EQ(Differences(Sum(), WorldSize()), 0);
  Sync();
  EXPECT_THROW(Sum(), std::exception);
}

DIST_TEST(Kill, LetsSurvivorsGoOnInANewGroup,
          Everywhere(3).Inject(Fault::Kill(1, AtPoint("step", 2)))) {
  int steps = 0;
  for (; steps < 2; ++steps) FaultPoint("step");
  ASSERT_NE(Rank(), 1);
  Sync();
  const GroupPtr survivors = NewGroup({0, 2});
  EXPECT_EQ(Differences(Sum(survivors), 2), 0);
  EXPECT_REPLICATED(steps, survivors);
}

DIST_TEST(Kill, InACallReachesAllSurvivorsByATimeout,
          World(4).Inject(Fault::Kill(1, BeforeCall(1)))) {
  Group()->setTimeout(std::chrono::seconds(1));
  EXPECT_THROW(Sum(), std::exception);
  const GroupPtr survivors = NewGroup({0, 2, 3});
  EXPECT_EQ(Differences(Sum(survivors), 3), 0);
}

DIST_TEST(Kill, IsADeadlockIfItDoesNotReachASurvivor,
          World(3)
              .Inject(Fault::Kill(1, AtPoint("end")))
              .FailsWith(kDeadlock, {"rank 0  waiting for rank 2  at Sync()",
                                     "give the calls a timeout"})) {
  FaultPoint("end");
  Sync();
  const GroupPtr survivors = NewGroup({0, 2});
  Rank() == 0 ? Sync() : static_cast<void>(Sum(survivors));
}

// Gloo's write to a dead peer gets the signal only now and then.
DIST_TEST(Kill, DoesNotEndSurvivorsBySigpipe,
          World(2).Inject(Fault::Kill(1, AtPoint("end")))) {
  FaultPoint("end");
  EXPECT_EQ(std::raise(SIGPIPE), 0);
}

DIST_TEST(ExpectDeath, DoesNotEndSurvivorsBySigpipe, World(2).ExpectDeath(1)) {
  EXPECT_EQ(std::raise(Rank() == 1 ? SIGKILL : SIGPIPE), 0);
}

DIST_TEST(Delay, LeavesSigpipeAlone,
          World(1)
              .Inject(Fault::Delay(0, AtPoint("end"), absl::Milliseconds(1)))
              .FailsWith(kCrash, {"SIGPIPE"})) {
  FaultPoint("end");
  std::raise(SIGPIPE);
}

DIST_TEST(Kill, AfterACallLetsThatCallCount,
          World(2).Inject(Fault::Kill(0, AfterCall("recv")))) {
  Tensors values = {at::ones({1})};
  (Rank() == 0 ? Group()->recv(values, 1, 0) : Group()->send(values, 0, 0))
      ->wait();
  EXPECT_EQ(Rank(), 1);
}

DIST_TEST(Kill, ExcusesNoSurvivor,
          World(2)
              .Inject(Fault::Kill(1, BeforeCall(1)))
              .FailsWith(kException,
                         {"rank 0 threw",
                          "injected: kill rank 1 before call 1 (allreduce)"})) {
  Sum();
}

DIST_TEST(
    Kill, ExcusesNoEarlierFailure,
    World(2).Inject(Fault::Kill(1, AtPoint("end"))).FailsWith(kAssertion)) {
  EXPECT_EQ(Rank(), 0);
  FaultPoint("end");
}

DIST_TEST(Kill, FailsACheckThatNeedsTheDead,
          World(2)
              .Inject(Fault::Kill(1, AtPoint("end")))
              .FailsWith(kException, {"cannot do without rank 1"})) {
  FaultPoint("end");
  EXPECT_REPLICATED(Rank());
}

DIST_TEST(ExpectDeath, TakesACrashOrAnExit,
          World(3).ExpectDeath(0).ExpectDeath(1)) {
  if (Rank() == 0) std::abort();
  if (Rank() == 1) std::exit(3);
  Sync();
  EXPECT_THROW(Sum(), std::exception);
}

DIST_TEST(ExpectDeath, FailsIfTheRankLives,
          World(2).ExpectDeath(1).FailsWith(kError,
                                            {"rank 1 was expected to die"})) {}

DIST_TEST(ExpectDeath, CoversNoOtherRank,
          World(2).ExpectDeath(1).FailsWith(kCrash, {"rank 0 died"})) {
  std::abort();
}

DIST_TEST(Freeze, StopsAllThreadsForAWhile,
          World(2).Inject(Fault::Freeze(1, BeforeCall(1), kWhile))) {
  const absl::Time start = absl::Now();
  EXPECT_EQ(Differences(Sum(), 2), 0);
  if (Rank() == 1) {
    EXPECT_GE(absl::Now() - start, kWhile);
  }
}

DIST_TEST(Freeze, ForEverLetsATimeoutFire,
          World(2).Inject(Fault::Freeze(1, AtPoint("work")))) {
  if (Rank() == 1) NotePid();
  FaultPoint("work");
  Sync();
  Tensors values = {at::ones({1})};
  c10d::AllreduceOptions options;
  options.timeout = absl::ToChronoMilliseconds(kWhile);
  EXPECT_THAT([&] { Group()->allreduce(values, options)->wait(); },
              ThrowsMessage<std::exception>(HasSubstr("Timed out")));
  EXPECT_TRUE(NotedRankIsFrozen());
}

class FreezeInACall : public testing::TestWithParam<bool> {};

DIST_TEST_P(FreezeInACall, IsADeadlockThoughAllHaveMadeIt,
            World(2)
                .Timeout(absl::Seconds(20))
                .Inject(Fault::Freeze(1, AtPoint("posted")))
                .FailsWith(kDeadlock, {"waiting for rank 1  at allreduce"})) {
  Tensors values = {at::ones({8})};
  if (Rank() == 1) {
    NotePid();
    const auto work = Group()->allreduce(values);
    FaultPoint("posted");
  }
  Sync();
  while (!NotedRankIsFrozen()) std::this_thread::yield();
  const auto work = Group()->allreduce(values);
  if (!GetParam()) work->wait();
  // As in DDP, where later buckets push the first out of the rank's last calls.
  const auto first = work->getFuture();
  for (int bucket = 0; bucket < 4; ++bucket) {
    values = {at::ones({8})};
    Group()->allreduce(values)->getFuture();
  }
  first->wait();
}

INSTANTIATE_TEST_SUITE_P(ByFuture, FreezeInACall, testing::Bool());

DIST_TEST(Freeze, ForEverIsADeadlockForCodeWithoutATimeout,
          World(3)
              .Inject(Fault::Freeze(1, BeforeCall(1)))
              .FailsWith(kDeadlock, {"waiting for rank 1", "was frozen"})) {
  Sum();
}

DIST_TEST(Delay, IsNoDeadlock,
          World(2).Inject(Fault::Delay(0, AfterCall(1), kWhile))) {
  const absl::Time start = absl::Now();
  Tensors values = {at::ones({1})};
  Group()->allreduce(values)->getFuture()->wait();
  if (Rank() == 0) {
    EXPECT_GE(absl::Now() - start, kWhile);
  }
  Sum();
}

DIST_TEST(FailCall, FailsTheWorkAndAllowsARetry,
          Everywhere(2).Inject(Fault::FailCall(1, BeforeCall(1)))) {
  if (Rank() == 1) {
    Tensors values = {at::ones({8}, Device())};
    const auto work = Group()->allreduce(values);
    EXPECT_TRUE(work->getFuture()->hasError());
    EXPECT_THAT([&] { work->wait(); },
                ThrowsMessage<c10::DistBackendError>(HasSubstr("injected")));
    EXPECT_EQ(Differences(values[0], 1), 0);
  }
  EXPECT_EQ(Differences(Sum(), 2), 0);
}

DIST_TEST(FailCall, ThatIsSwallowedLeavesThePeerWaiting,
          World(2)
              .Inject(Fault::FailCall(1, AtPoint("step")))
              .FailsWith(kDeadlock, {"injected: fail a call of rank 1 at point "
                                     "\"step\" (allreduce)"})) {
  Sum();
  FaultPoint("step");
  EXPECT_THROW(Sum(), c10::DistBackendError);
}

DIST_TEST(Corrupt, ChangesOneElementOnOneRank,
          Everywhere(3).Inject(Fault::Corrupt(2, BeforeCall(2)))) {
  EXPECT_EQ(Differences(Sum(), 3), 0);
  EXPECT_EQ(Differences(Sum(), 3), Rank() == 2 ? 1 : 0);
  EXPECT_EQ(Differences(Sum(), 3), 0);
}

DIST_TEST(Corrupt, ReachesTheRootOfAReduce,
          World(2).Inject(Fault::Corrupt(1, BeforeCall("reduce")))) {
  Tensors values = {at::ones({8})};
  Group()->reduce(values)->wait();
  if (Rank() == 0) {
    EXPECT_EQ(Differences(values[0], 2), 1);
  }
}

class CorruptASend : public testing::TestWithParam<at::ScalarType> {};

DIST_TEST_P(CorruptASend, SparesTheSendersTensor,
            World(2).Inject(Fault::Corrupt(0, BeforeCall(1)))) {
  Tensors values = {at::ones({3, 5}, GetParam())};
  (Rank() == 0 ? Group()->send(values, 1, 0) : Group()->recv(values, 0, 0))
      ->wait();
  EXPECT_EQ(Differences(values[0], 1), Rank());
}

INSTANTIATE_TEST_SUITE_P(, CorruptASend,
                         testing::Values(at::kBool, at::kChar, at::kBFloat16,
                                         at::kLong, at::kDouble));

DIST_TEST(NeverFired, FailsTheTest,
          World(2)
              .Inject(Fault::Kill(1, BeforeCall(2)),
                      Fault::Corrupt(0, BeforeCall(1)),
                      Fault::Kill(0, AtPoint("typo")))
              .FailsWith(kError,
                         {"never fired: kill rank 1 before call 2",
                          "checked calls: 1, named \"barrier\"",
                          "corrupt a call of rank 0", "a call without data",
                          "point \"typo\"", "named \"type\""})) {
  FaultPoint("type");
  Group()->barrier()->wait();
}

DIST_TEST(Explore, PassesCorrectCode, World(3).Explore(8)) {
  Tensors first = {at::ones({8})};
  const auto future = Group()->allreduce(first)->getFuture();
  FaultPoint("between");
  EXPECT_EQ(Differences(Sum(), 3), 0);
  future->wait();
  Sync();
  EXPECT_REPLICATED(first[0]);
}

DIST_TEST(Explore, GoesWithFaults,
          World(2).Explore(4).Inject(Fault::Kill(1, BeforeCall(2)))) {
  Sum();
  Sync();
  EXPECT_THROW(Sum(), std::exception);
}

}  // namespace
}  // namespace lockstep
