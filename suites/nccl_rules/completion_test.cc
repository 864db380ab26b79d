// Which works NCCL returns, and what completes a call.

#include <chrono>
#include <string>
#include <thread>
#include <vector>

#include "suites/nccl_rules/programs.h"

namespace lockstep::nccl_rules {
namespace {

WorkPtr SynchronousAllReduce(const at::Tensor& tensor) {
  Tensors tensors = {tensor};
  c10d::AllreduceOptions options;
  options.asyncOp = false;
  return Group()->allreduce(tensors, options);
}

RULE(ASynchronousCallHasNoWork, Nccl(2), kCrash, "SIGSEGV") {
  const at::Tensor sum = Filled(1);
  const WorkPtr work = SynchronousAllReduce(sum);
  if (Faulty() || work) work->wait();
  EXPECT_EQ(First(sum), 2);
}

DIST_TEST(ABatch, HasOneWorkUnlessItIsEmpty, Nccl(2)) {
  EXPECT_EQ(InBatch([] {}), nullptr);
  const Tensors data = {Filled(-1), Filled(-1), Filled(1)};
  InBatch([&] {
    for (const int peer : {0, 1}) {
      EXPECT_EQ(Receive(peer, data[peer]), nullptr);
      EXPECT_EQ(Send(peer), nullptr);
    }
    AllReduce(data[2]);
  })->wait();
  for (int i = 0; i < 3; ++i) EXPECT_EQ(First(data[i]), i);
}

RULE(AWorkInABatchWaitsForNothing, Nccl(2), kBufferRace, "read an output",
     "the work that endCoalescing() returns") {
  const at::Tensor sum = Filled(1);
  WorkPtr own;
  const WorkPtr batch = InBatch([&] { own = AllReduce(sum); });
  (Faulty() ? own : batch)->wait();
  const double first = First(sum);
  batch->wait();
  EXPECT_EQ(first, Faulty() ? 1 : 2);
}

RULE(ABatchStartsAtItsEnd, Nccl(2), kUnwaitedWork, "never ended it") {
  Group()->startCoalescing(Device().type());
  Send(Next());
  Receive(Next());
  if (!Faulty()) Group()->endCoalescing(Device().type());
}

RULE(ALaterCallOnTheStreamCompletesADroppedOne, Nccl(2), kUnwaitedWork,
     "dropped the work") {
  const GroupPtr other = NewGroup({0, 1});
  const at::Tensor sum = Filled(1);
  AllReduce(sum);
  AllReduce(Filled(1), Faulty() ? other : Group())->wait();
  EXPECT_EQ(First(sum), Faulty() ? 1 : 2);
}

DIST_TEST(ADroppedReceive, IsCompletedByACollectiveInAnEagerGroup, Eager(2)) {
  const at::Tensor data = Filled(Rank());
  Rank() == 0 ? Send(1, data) : Receive(0, data);
  AllReduce()->wait();
  EXPECT_EQ(First(data), 0);
}

std::vector<std::string> OnlyIfLazy() {
  return {"this holds only for lazy groups"};
}

DIST_TEST(ADroppedReceive, IsNotInALazyOne,
          Failing(Nccl(2), kUnwaitedWork, OnlyIfLazy())) {
  const at::Tensor data = Filled(Rank());
  Rank() == 0 ? Send(1, data) : Receive(0, data);
  AllReduce()->wait();
  First(data);
}

DIST_TEST(AKeptReceive, IsReadAfterACollective,
          Failing(Nccl(2), kBufferRace, OnlyIfLazy())) {
  const at::Tensor data = Filled(Rank());
  const WorkPtr kept = Rank() == 0 ? Send(1, data) : Receive(0, data);
  AllReduce()->wait();
  First(data);
}

DIST_TEST(AKeptReceive, IsGivenToACollective,
          Failing(Nccl(2), kBufferRace, OnlyIfLazy())) {
  const at::Tensor data = Filled(Rank());
  const WorkPtr kept = Rank() == 0 ? Send(1) : Receive(0, data);
  AllReduce(data)->wait();
}

DIST_TEST(AKeptSend, IsOverwrittenAfterACollective,
          Failing(Nccl(2), kBufferRace, OnlyIfLazy())) {
  const at::Tensor data = Filled(Rank());
  const WorkPtr kept = Rank() == 0 ? Send(1, data) : Receive(0);
  AllReduce()->wait();
  *data.data_ptr<float>() = 5;
}

DIST_TEST(DroppedWork, IsCompletedByWaitForPendingWorksAndShutdown, Nccl(2)) {
  const at::Tensor sum = Filled(1);
  AllReduce(sum);
  Group()->getDefaultBackend()->waitForPendingWorks();
  EXPECT_EQ(First(sum), 2);
  AllReduce(sum);
  Group()->shutdown();
  EXPECT_EQ(First(sum), 4);
}

RULE(ASendNeedsNoWait, Nccl(2), kBufferRace, "wrote to a buffer") {
  const at::Tensor data = Filled(Rank());
  if (Rank() == 1) return static_cast<void>(Receive(0, data)->wait());
  const WorkPtr kept = Send(1, data);
  if (Faulty()) *data.data_ptr<float>() = 5;
}

DIST_TEST(DroppedSends, DoNotPileUp, NotCompared(Nccl(2))) {
  const at::Tensor first = Filled(Rank());
  for (int i = 0; i < 100; ++i) {
    if (Rank() == 0) Send(1, i == 0 ? first : Filled(0));
    if (Rank() == 1) Receive(0)->wait();
    // The checker does not see this wait.
    if (i == 0) Unwrap(Group()->getDefaultBackend())->waitForPendingWorks();
  }
  EXPECT_EQ(first.storage().use_count(), 1);
}

DIST_TEST(ACall, MayUseTheResultOfAnEarlierOneOnItsStream, Nccl(3)) {
  const at::Tensor sum = Filled(1);
  AllReduce(sum);
  AllReduce(sum);
  AllReduce(sum)->wait();
  EXPECT_EQ(First(sum), 27);
}

RULE(AResultThatALaterCallReadsIsStillInFlight, Eager(2), kBufferRace,
     "read an output") {
  const at::Tensor sum = Filled(1);
  const WorkPtr first = AllReduce(sum);
  const at::Tensor copy = Filled(0);
  const WorkPtr second = Rank() == 0 ? Send(1, sum) : Receive(0, copy);
  if (Faulty() && Rank() == 0) First(sum);
  second->wait();
  EXPECT_EQ(First(Rank() == 0 ? sum : copy), 2);
}

DIST_TEST(ACall, WorksInInferenceMode, Nccl(2)) {
  const c10::InferenceMode inference;
  const at::Tensor sum = Filled(1);
  AllReduce(sum)->wait();
  EXPECT_EQ(First(sum), 2);
}

DIST_TEST(ATransfer, CanBePolledAndHasAFuture, Nccl(2)) {
  const at::Tensor data = Filled(Rank() + 5);
  const WorkPtr there = Rank() == 0 ? Send(1, data) : Receive(0, data);
  while (!there->isCompleted()) std::this_thread::yield();
  EXPECT_EQ(First(data), 5);
  data.add_(Rank());
  const auto back =
      (Rank() == 0 ? Receive(1, data) : Send(0, data))->getFuture();
  back->waitAndThrow();
  EXPECT_EQ(First(back->value().toTensorVector()[0]), 6);
}

// By default, the watchdog of real NCCL ends the process after an error.
World WithoutWatchdog(int size) {
  return Nccl(size).Env("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0");
}

DIST_TEST(AWaitThatTimesOut, AbortsTheGroup, WithoutWatchdog(2)) {
  WarmUp();
  if (Rank() == 1) return;
  EXPECT_THROW(Receive(1)->wait(std::chrono::milliseconds(300)),
               c10::DistBackendError);
  EXPECT_THROW(Receive(1), c10::DistBackendError);
}

DIST_TEST(AnInjectedFailure, OfASynchronousCallIsThrown,
          Nccl(2).Inject(Fault::FailCall(0, BeforeCall(1)))) {
  const at::Tensor sum = Filled(1);
  if (Rank() == 0) {
    EXPECT_THROW(SynchronousAllReduce(sum), c10::DistBackendError);
  }
  SynchronousAllReduce(sum);
  EXPECT_EQ(First(sum), 2);
}

DIST_TEST(Survivors, GoOnInAGroupOfTheirOwn,
          WithoutWatchdog(3).Inject(Fault::Kill(2, BeforeCall(2)))) {
  const GroupPtr survivors = NewGroup({0, 1});
  Group()->barrier()->wait();
  EXPECT_ANY_THROW(AllReduce()->wait(std::chrono::seconds(1)));
  const at::Tensor sum = Filled(1);
  AllReduce(sum, survivors)->wait();
  EXPECT_EQ(First(sum), 2);
}

}  // namespace
}  // namespace lockstep::nccl_rules
