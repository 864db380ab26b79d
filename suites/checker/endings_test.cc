// Calls that are in flight when a test ends, and calls that fail.

#include <chrono>
#include <stdexcept>
#include <thread>

#include "suites/checker/calls.h"

namespace lockstep::checker_test {
namespace {

using Future = c10::ivalue::Future;

// Returns a call that Gloo accepts and then fails on all ranks.
WorkPtr FailingCall() {
  Tensors tensors = {at::ones({4})};
  return Group()->allreduce(tensors, {.reduceOp = c10d::ReduceOp::BAND});
}

// Returns a call that times out, provided that no peer makes it.
WorkPtr TimingOut(const GroupPtr& group) {
  Tensors tensors = {at::ones({4})};
  return group->allreduce(tensors, {.timeout = std::chrono::milliseconds(50)});
}

DIST_TEST(ACallback, CountsThoughTheTestHasReturned,
          Ranks(2).FailsWith(kAssertion, {"rank 0 failed", "too late"})) {
  if (Rank() == 0) {
    AllReduce(at::ones({1 << 20}))->getFuture()->addCallback([](Future&) {
      ADD_FAILURE() << "too late";
    });
  }
  Sync();  // Rank 0 returns before rank 1 has made its call.
  if (Rank() == 1) AllReduce(at::ones({1 << 20}))->wait();
}

DIST_TEST(ACallback, MayMakeACallWhoseCallbackCounts,
          Ranks(2).FailsWith(kAssertion, {"the second"})) {
  AllReduce()->getFuture()->addCallback([](Future&) {
    AllReduce(at::ones({1 << 20}))->getFuture()->addCallback([](Future&) {
      ADD_FAILURE() << "the second";
    });
  });
}

DIST_TEST(ACallback, ThatIsRightPasses, Ranks(2)) {
  AllReduce(RankValues({4}))->getFuture()->addCallback([](Future& done) {
    EXPECT_THAT(done.value().toTensorVector().at(0),
                TensorEq(SumOfRankValues({4})));
  });
}

DIST_TEST(ACallback, ThatWaitsInVainIsADeadlock,
          Ranks(2).FailsWith(kDeadlock)) {
  if (Rank() == 1) Sync();
  const auto future = AllReduce()->getFuture();
  if (Rank() == 1) return future->wait();
  future->addCallback([](Future&) { Receive(1)->wait(); });
  Sync();
}

World Unreceived() {
  return Ranks(2).FailsWith(kException,
                            {"never received the error", "non-integral dtype",
                             "allreduce  float32[4] BAND", "Allow"});
}

DIST_TEST(AnError, IsMissedByAWaitForTheFuture, Unreceived()) {
  FailingCall()->getFuture()->wait();
}

DIST_TEST(AnError, IsMissedByAPoll, Unreceived()) {
  const WorkPtr work = FailingCall();
  while (!work->isCompleted()) std::this_thread::yield();
}

DIST_TEST(AnError, IsMissedByAFutureThatIsDropped, Unreceived()) {
  FailingCall()->getFuture();
}

DIST_TEST(AnError, IsMissedByAWaitForAChainedFuture, Unreceived()) {
  FailingCall()
      ->getFuture()
      ->then([](Future& done) { return done.value(); }, c10::AnyType::get())
      ->wait();
}

DIST_TEST(AnError, IsMissedByAWaitForAllFutures, Unreceived()) {
  c10::List<c10::intrusive_ptr<Future>> futures(
      c10::FutureType::create(c10::ListType::ofTensors()));
  for (int i = 0; i < 2; ++i) futures.push_back(FailingCall()->getFuture());
  c10::collectAll(futures)->wait();
}

DIST_TEST(AnError, IsNotExcusedByAnEarlierCallsIfItIsWaitedFor, Unreceived()) {
  const WorkPtr first = FailingCall();
  const auto missed = FailingCall()->getFuture();
  EXPECT_THROW(first->wait(), c10::Error);
  missed->wait();
}

DIST_TEST(AnError, IsNotExcusedByAllowingDeadlocks, Unreceived()) {
  const Allow allow(kDeadlock);
  FailingCall()->getFuture()->wait();
}

DIST_TEST(AnError, IsNotExcusedByAnotherThatWasReceived, Unreceived()) {
  const auto missed = FailingCall()->getFuture();
  EXPECT_THROW(FailingCall()->wait(), c10::Error);
  missed->wait();
}

DIST_TEST(AnError, IsReceivedByAnyThrow, Ranks(2)) {
  EXPECT_THROW(FailingCall()->wait(), c10::Error);
  EXPECT_THROW(FailingCall()->getFuture()->waitAndThrow(), c10::Error);
  const auto chained = FailingCall()->getFuture()->then(
      [](Future& done) { return done.value(); }, c10::AnyType::get());
  EXPECT_THROW(chained->waitAndThrow(), c10::Error);
}

DIST_TEST(AnError, IsReceivedByACallbackThatCatchesIt, Ranks(2)) {
  FailingCall()->getFuture()->addCallback(
      [](Future& done) { EXPECT_THROW(done.value(), c10::Error); });
}

DIST_TEST(AnError, IsReceivedFromALaterBarrier, Ranks(2)) {
  const WorkPtr work = Rank() == 0 ? TimingOut(Group()) : nullptr;
  if (Rank() == 0) {
    EXPECT_THROW(Group()->barrier()->wait(), std::exception);
  }
  Sync();
}

DIST_TEST(AnError, IsReceivedFromTheWork, Ranks(2)) {
  const WorkPtr work = FailingCall();
  work->getFuture()->wait();
  // Gloo gives the error to the future before the work.
  while (!work->isCompleted()) std::this_thread::yield();
  EXPECT_NE(work->exception(), nullptr);
}

DIST_TEST(AnError, ThatOnlyAFutureShowsNeedsAnAllow, Ranks(2)) {
  const Allow allow(kException);
  const auto future = FailingCall()->getFuture();
  future->wait();
  EXPECT_TRUE(future->hasError());
}

DIST_TEST(AnError, IsExplainedByAPlannedDeath,
          Ranks(2).Inject(Fault::Kill(1, BeforeCall(1)))) {
  const auto future = AllReduce()->getFuture();
  future->wait();
  EXPECT_TRUE(future->hasError());
}

DIST_TEST(AnError, LeavesTheOtherChecksOfItsGroupOn,
          Ranks(2).FailsWith(kCollectiveMismatch,
                             {"not all ranks made call 2"})) {
  EXPECT_THROW(FailingCall()->wait(), c10::Error);
  if (Rank() == 0) AllReduce()->getFuture();
}

DIST_TEST(AnError, ThatIsAllowedDoesNotExcuseAMissingCall,
          Ranks(2).FailsWith(kCollectiveMismatch)) {
  const Allow allow(kException);
  if (Rank() == 0) AllReduce()->getFuture();
}

DIST_TEST(ATimeout, LeavesTheChecksOfOtherGroupsOn,
          Ranks(2).FailsWith(kBufferRace, {"aten::div_"})) {
  const GroupPtr other = NewGroup({0, 1});
  const at::Tensor sum = at::ones({4});
  if (Rank() == 1) Sync();
  const auto future = AllReduce(sum)->getFuture();
  if (Rank() == 0) {
    EXPECT_THROW(TimingOut(other)->wait(), std::exception);
    sum.div_(2);
    Sync();
  }
  future->wait();
}

void WaitForBoth(const WorkPtr& first, const WorkPtr& second) {
  first->wait();
  second->wait();
}

DIST_TEST(Unwinding, FromAFailedCallMayDropWork, Ranks(2)) {
  const auto step = [] {
    const WorkPtr first = FailingCall();
    WaitForBoth(first, AllReduce());
  };
  EXPECT_THROW(step(), c10::Error);
}

DIST_TEST(Unwinding, FromAFailedCallMayDropAFutureThatFailsToo, Ranks(2)) {
  const auto step = [] {
    const auto first = FailingCall()->getFuture();
    const auto second = FailingCall()->getFuture();
    first->waitAndThrow();
    second->waitAndThrow();
  };
  EXPECT_THROW(step(), c10::Error);
}

DIST_TEST(Unwinding, FromAPeersDeathMayDropWork,
          Ranks(2).Inject(Fault::Kill(1, BeforeCall(1)))) {
  EXPECT_THROW(WaitForBoth(AllReduce(), AllReduce()), std::exception);
}

DIST_TEST(Unwinding, FromAnythingElseMayNot,
          Ranks(2).FailsWith(kUnwaitedWork)) {
  const auto step = [] {
    const WorkPtr work = AllReduce();
    throw std::runtime_error("no more batches");
  };
  EXPECT_THROW(step(), std::runtime_error);
}

DIST_TEST(ABarrier, CompletesEarlierCollectivesOnGloo, World(1, 2)) {
  const Tensors sums = {RankValues({4}), RankValues({4})};
  const WorkPtr kept = AllReduce(sums[0]);
  AllReduce(sums[1]);
  Group()->barrier()->wait();
  EXPECT_THAT(sums, testing::Each(TensorEq(SumOfRankValues({4}))));
}

DIST_TEST(ABarrier, CompletesAReduceScatterOfLists, Ranks(2)) {
  Tensors own = {at::zeros({4})};
  Lists parts = {{RankValues({4}), RankValues({4})}};
  Group()->reduce_scatter(own, parts);
  Group()->barrier()->wait();
  EXPECT_THAT(own[0], TensorEq(SumOfRankValues({4})));
}

DIST_TEST(ABarrier, CompletesNoSendOrReceive, Ranks(2).FailsWith(kBufferRace)) {
  const at::Tensor tensor = at::ones({4});
  const WorkPtr work = Rank() == 0 ? Send(1, tensor) : Receive(0, tensor);
  Group()->barrier()->wait();
  tensor.sum();
  work->wait();
}

DIST_TEST(ABarrier, CompletesNothingInAnotherGroup,
          Ranks(2).FailsWith(kUnwaitedWork)) {
  const GroupPtr other = NewGroup({0, 1});
  AllReduce();
  other->barrier()->wait();
}

DIST_TEST(AGroupsTimeout, StillShowsWhoWaitedForWhom,
          Ranks(2).FailsWith(kException,
                             {"Timed out", "who waited for whom",
                              "rank 1  waiting for rank 0  at allreduce"})) {
  Group()->setTimeout(std::chrono::seconds(1));
  if (Rank() == 1) AllReduce()->wait();
  Sync();
}

}  // namespace
}  // namespace lockstep::checker_test
