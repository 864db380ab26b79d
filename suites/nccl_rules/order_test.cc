// The orders of calls on which NCCL hangs or swaps data.

#include <algorithm>
#include <chrono>
#include <future>
#include <optional>
#include <thread>

#include "absl/time/clock.h"
#include "suites/nccl_rules/programs.h"

namespace lockstep::nccl_rules {
namespace {

RULE(TagsAreIgnored, Nccl(2), kCollectiveMismatch, "NCCL ignores tags",
     "to rank 1, tag 1", "from rank 0, tag 2") {
  const auto transfer = [](int tag) {
    const at::Tensor data = Filled(Rank() == 0 ? tag : -1);
    (Rank() == 0 ? Send(1, data, Group(), tag) : Receive(0, data, Group(), tag))
        ->wait();
    EXPECT_EQ(First(data), tag);
  };
  const bool swaps = Faulty() && Rank() == 1;
  transfer(swaps ? 2 : 1);
  transfer(swaps ? 1 : 2);
}

RULE(BothReceiveFirst, Nccl(2), kDeadlock, "ranks 0-1 will hang on NCCL\n",
     "rank 0  1. recv", "rank 1  2. send",
     "order_test.cc:", "a send cannot start before an earlier receive",
     "batch these calls") {
  WarmUp();
  const at::Tensor data = Filled(-1);
  if (Faulty()) {
    WaitForAll({Receive(Next(), data), Send(Next())});
  } else {
    InBatch([&] {
      Receive(Next(), data);
      Send(Next());
    })->wait();
  }
  EXPECT_EQ(First(data), Next());
}

RULE(BothSendFirst, Nccl(2), kDeadlock, "ranks 0-1 may hang on NCCL\n",
     "Small sends finish early", "let one side receive first") {
  WarmUp();
  if (Faulty() || Rank() == 0) {
    WaitForAll({Send(Next()), Receive(Next())});
  } else {
    WaitForAll({Receive(Next()), Send(Next())});
  }
}

RULE(FirstReceivesBlockTheHosts, Nccl(2), kDeadlock, "will hang on NCCL\n",
     "the first send to a peer in a group, and the first receive") {
  const GroupPtr to[] = {Group(), NewGroup({0, 1})};
  if (!Faulty()) std::ranges::for_each(to, WarmUp);
  WaitForAll({Receive(Next(), Filled(-1), to[Rank()]),
              Send(Next(), Filled(1), to[Next()])});
}

RULE(AFirstSendBlocksBeforeASync, Nccl(2), kDeadlock, "will hang on NCCL",
     "Sync()") {
  if (!Faulty()) WarmUp();
  if (Rank() == 0) Send(1)->wait();
  Sync();
  if (Rank() == 1) Receive(0)->wait();
}

void CrossASendWithAnAllReduce(const GroupPtr& for_sends) {
  WarmUp();
  WarmUp(for_sends);
  if (Rank() == 0) WaitForAll({Send(1, Filled(0), for_sends), AllReduce()});
  if (Rank() == 1) WaitForAll({AllReduce(), Receive(0, Filled(0), for_sends)});
}

RULE(ASendCrossesACollective, Nccl(2), kDeadlock,
     "may hang on NCCL if the group is eager", "holds only for eager groups",
     "rank 0  2. allreduce", "rank 1  1. allreduce", "a group of their own") {
  CrossASendWithAnAllReduce(Faulty() ? Group() : NewGroup({0, 1}));
}

DIST_TEST(ASendCrossesACollective, InALazyGroup, Lazy(2)) {
  CrossASendWithAnAllReduce(Group());
}

void ReceiveFirstInARing() {
  WarmUp();
  WaitForAll({Receive(Previous()), Send(Next())});
}

DIST_TEST(ARingReceivesFirst, InAnEagerGroup,
          Failing(Eager(3), kDeadlock, {"ranks 0-2 will hang on NCCL\n"})) {
  ReceiveFirstInARing();
}

DIST_TEST(ARingReceivesFirst, InALazyGroup, Lazy(3)) { ReceiveFirstInARing(); }

RULE(BatchesCross, Lazy(2), kDeadlock, "recv, batched", "will hang on NCCL") {
  const auto receive = [] { Receive(Next()); };
  const auto send = [] { Send(Next()); };
  const bool sends_first = !Faulty() && Rank() == 0;
  WaitForAll({sends_first ? InBatch(send) : InBatch(receive),
              sends_first ? InBatch(receive) : InBatch(send)});
}

void BatchBetweenTwoOfThree() {
  if (Rank() == 2) return;
  InBatch([] {
    Send(1 - Rank());
    Receive(1 - Rank());
  })->wait();
}

RULE(AFirstBatchNeedsAllMembers, Nccl(3), kDeadlock,
     "will hang on NCCL if the group is lazy", "holds only for lazy groups",
     "rank 2  finished", "such as barrier()") {
  if (!Faulty()) Group()->barrier()->wait();
  BatchBetweenTwoOfThree();
}

DIST_TEST(AFirstBatchNeedsAllMembers, NotInAnEagerGroup, Eager(3)) {
  BatchBetweenTwoOfThree();
}

// The model lets this pass. By its source, NCCL may hang on it unless
// NCCL_RUNTIME_CONNECT is 0, which a run of tools/gpu would show.
DIST_TEST(AFirstCollective, DoesNotBlockTheHostInAnEagerGroup, Eager(2)) {
  if (Rank() == 0) AllReduce();
  Sync();
  if (Rank() == 1) AllReduce();
}

void BatchOnlyTheSend(bool only) {
  WarmUp();
  const auto transfer = [] { return Rank() == 0 ? Send(1) : Receive(0); };
  (Rank() == 1 && only ? transfer() : InBatch(transfer))->wait();
}

RULE(BatchedMeetsUnbatched, Nccl(2), kDeadlock, "if the group is lazy",
     "send, batched", "batch both the send and its receive") {
  BatchOnlyTheSend(Faulty());
}

DIST_TEST(BatchedMeetsUnbatched, InALazyGroup,
          Failing(Lazy(2), kDeadlock, {"will hang", "batch both"})) {
  BatchOnlyTheSend(true);
}

DIST_TEST(BatchedMeetsUnbatched, InAnEagerGroup, Eager(2)) {
  BatchOnlyTheSend(true);
}

RULE(CollectivesOfTwoGroupsCross, Nccl(2), kDeadlock, "may hang on NCCL\n",
     "their collectives in one order", "in group \"group1\"") {
  const GroupPtr groups[] = {WarmUp(), WarmUp(NewGroup({0, 1}))};
  const int first = Faulty() ? Rank() : 0;
  WaitForAll({AllReduce(Filled(1), groups[first]),
              AllReduce(Filled(1), groups[1 - first])});
}

DIST_TEST(CollectivesOfTwoGroupsCross, WithWaitsBetween,
          Failing(Nccl(2), kDeadlock, {"will hang", "in one order"})) {
  const GroupPtr groups[] = {WarmUp(), WarmUp(NewGroup({0, 1}))};
  for (const int i : {Rank(), Next()}) AllReduce(Filled(1), groups[i])->wait();
}

DIST_TEST(CollectivesOfTwoGroupsCross, NotOnAThreadForEach, Nccl(2)) {
  const GroupPtr groups[] = {WarmUp(), WarmUp(NewGroup({0, 1}))};
  std::promise<WorkPtr> other;
  const std::jthread thread(
      [&] { other.set_value(AllReduce(Filled(1), groups[Rank()])); });
  WaitForAll({other.get_future().get(), AllReduce(Filled(1), groups[Next()])});
}

RULE(AWaitForAFutureOrdersLaterCalls, Nccl(3), kDeadlock, "group is eager") {
  WarmUp();
  if (Rank() == 0 && Faulty()) return WaitForAll({Receive(2), Send(1)});
  if (Rank() == 0) return WaitForAll({Send(1), Receive(2)});
  Receive(Previous())->getFuture()->waitAndThrow();
  Send(Next())->wait();
}

RULE(ThePeerHasFinished, Nccl(2), kDeadlock, "rank 0 may hang on NCCL",
     "rank 1  finished", "without the matching call") {
  WarmUp();
  if (Rank() == 0) Send(1);
  if (Rank() == 1 && !Faulty()) Receive(0)->wait();
}

RULE(AHangThatOnlyMayHappenCanBeAllowed, Nccl(2), kDeadlock, "may hang") {
  WarmUp();
  std::optional<Allow> allow;
  if (!Faulty()) allow.emplace(kDeadlock);
  WaitForAll({Send(Next()), Receive(Next())});
}

DIST_TEST(AHang, IsNotErasedByALaterAbort,
          Failing(Nccl(2), kDeadlock, {"may hang"})) {
  WarmUp();
  WaitForAll({Send(Next()), Receive(Next())});
  Sync();
  Group()->abort();
}

DIST_TEST(AHang, IsFoundIfSendsAreAwaitedByTheirFutures,
          NotCompared(Nccl(2)).FailsWith(kDeadlock)) {
  const GroupPtr to[] = {WarmUp(), WarmUp(NewGroup({0, 1}))};
  Send(Next(), Filled(0), to[Next()])->getFutureResult()->wait();
  Receive(Next(), Filled(0), to[Rank()])->wait();
}

RULE(WaitForPendingWorksBlocksTheHost, Nccl(2), kDeadlock, "may hang",
     "Sync()") {
  WarmUp();
  if (Rank() == 0) Send(1)->wait();
  if (Faulty()) Group()->getDefaultBackend()->waitForPendingWorks();
  Sync();
  if (Rank() == 1) Receive(0)->wait();
}

// On real NCCL a small send may be.
DIST_TEST(ASend, IsNotCompleteBeforeItsReceive, NotCompared(Lazy(2))) {
  WarmUp();
  if (Rank() == 0) {
    const WorkPtr sent = Send(1);
    sent->wait();
    EXPECT_FALSE(sent->isCompleted());
  }
  Sync();
  if (Rank() == 1) Receive(0)->wait();
}

DIST_TEST(BatchedAndUnbatchedSends, KeepTheirReceives, Nccl(2)) {
  WarmUp();
  const auto transfer = [](const at::Tensor& data) {
    return Rank() == 0 ? Send(1, data) : Receive(0, data);
  };
  const Tensors data = {Filled(Rank() == 0 ? 1 : 0),
                        Filled(Rank() == 0 ? 2 : 0)};
  // Only rank 0's batch is queued behind a call that has yet to end.
  if (Rank() == 0) AllReduce();
  if (Rank() == 0)
    WaitForAll({InBatch([&] { transfer(data[0]); }), transfer(data[1])});
  if (Rank() == 1) {
    AllReduce()->wait();
    InBatch([&] { transfer(data[0]); })->wait();
    transfer(data[1])->wait();
  }
  EXPECT_EQ(First(data[0]), 1);
  EXPECT_EQ(First(data[1]), 2);
}

DIST_TEST(ARefusedCall, NeedsNoAnswer, Nccl(2)) {
  WarmUp();
  if (Rank() == 1) return;
  EXPECT_THROW(AllReduce(Filled(1, at::kShort)), c10::TypeError);
  Group()->shutdown();
  EXPECT_THROW(Send(1), c10::DistBackendError);
}

DIST_TEST(AnAbort, LetsASendGoUnanswered, Nccl(2)) {
  WarmUp();
  if (Rank() == 1) return;
  Send(1);
  Group()->abort();
  Group()->shutdown();
}

DIST_TEST(AHang, IsFoundBesideAnIdleThreadAndLongTimeouts,
          Failing(Nccl(2), kDeadlock, {"will hang on NCCL"})) {
  std::thread([] { absl::SleepFor(absl::Hours(1)); }).detach();
  WarmUp();
  for (const WorkPtr& work : {Receive(Next()), Send(Next())})
    work->wait(std::chrono::minutes(1));
}

// The suite's teardown makes calls after the ranks have finished a case.
class ReusedRanks : public testing::Test {
 protected:
  static void TearDownTestSuite() {
    if (!InRank()) return;
    if (Rank() == 1) absl::SleepFor(absl::Milliseconds(300));
    AllReduce()->wait();
  }
};
DIST_SUITE(ReusedRanks, Nccl(2).ReuseRanks());

TEST_F(ReusedRanks, MayDropTheirLastWork) { AllReduce(); }
TEST_F(ReusedRanks, MayBeSlowToBeginTheNextCase) {
  if (Rank() == 0) absl::SleepFor(absl::Milliseconds(300));
  const at::Tensor sum = Filled(1);
  AllReduce(sum)->wait();
  EXPECT_EQ(First(sum), 2);
}

}  // namespace
}  // namespace lockstep::nccl_rules
