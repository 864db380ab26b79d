// Calls that disagree with those of their peers, and some that only appear to.

#include <cstdio>
#include <functional>
#include <optional>
#include <stdexcept>

#include "suites/checker/calls.h"

namespace lockstep::checker_test {
namespace {

World Disagree(std::vector<std::string> texts, int size = 2) {
  return Ranks(size).FailsWith(kCollectiveMismatch, std::move(texts));
}

void Step() { AllReduce(at::ones({128}))->wait(); }
void Save() { Group()->barrier()->wait(); }

DIST_TEST(Mismatch, GroupsRanksByWhatTheyDid,
          Disagree({"ranks disagree about call 2 in group \"world\"\n",
                    "\n  ranks 0,2-3  allreduce  float32[128] SUM  in ",
                    "::AllReduce ", "suites/checker/calls.h:",
                    " from suites/checker/mismatch_test.cc:",
                    "\n  rank  1      barrier                      in ",
                    "last agreed: call 1, broadcast float32[3] from rank 2"},
                   4)) {
  Broadcast(at::ones({3}), 2)->wait();
  Sync();
  Rank() == 1 ? Save() : Step();
}

DIST_TEST(Mismatch, InShapeWithAsManyElements, Disagree({"in the shape"})) {
  AllReduce(Rank() == 0 ? at::ones({2, 3}) : at::ones({3, 2}))->wait();
}

DIST_TEST(Mismatch, InASizeThatWouldAbortGloo, Disagree({"in the shape"})) {
  Broadcast(at::ones({Rank() == 0 ? 4096 : 1}))->wait();
}

DIST_TEST(Mismatch, InADtypeOfEqualWidth, Disagree({"in the dtype"})) {
  AllReduce(at::ones({4}, Rank() == 0 ? at::kHalf : at::kBFloat16))->wait();
}

DIST_TEST(Mismatch, InTheReduceOp, Disagree({"in the reduce op", "MAX"})) {
  Tensors tensors = {at::ones({4})};
  using c10d::ReduceOp;
  Group()
      ->reduce(tensors,
               {.reduceOp = Rank() == 0 ? ReduceOp::SUM : ReduceOp::MAX})
      ->wait();
}

DIST_TEST(Mismatch, InTheRoot, Disagree({"in the root", "from rank 1"})) {
  Broadcast(at::ones({4}), Rank())->wait();
}

DIST_TEST(Mismatch, InTheNumberOfTensors, Disagree({"number of tensors"})) {
  Tensors tensors = {at::ones({4})};
  if (Rank() == 1) tensors.push_back(at::ones({4}));
  Group()->allreduce_coalesced(tensors)->wait();
}

DIST_TEST(Mismatch, InSplitSizes,
          Disagree({"what rank 2 gives to rank 1: it is float32[1], and "
                    "float32[2] is expected",
                    "the input splits of rank 2 are [1, 1, 1] of float32[3], "
                    "and the output splits of rank 1 are [1, 1, 2]"},
                   3)) {
  std::vector<int64_t> given = {1, 1, 1};
  std::vector<int64_t> taken = {1, 1, Rank() == 1 ? 2 : 1};
  at::Tensor input = at::ones({3});
  at::Tensor output = at::ones({2 + taken[2]});
  Group()
      ->getDefaultBackend()
      ->alltoall_base(output, input, taken, given)
      ->wait();
}

DIST_TEST(Mismatch, InWhatARankGivesItself,
          Disagree({"rank 0 gives to rank 0"}, 1)) {
  std::vector<int64_t> given = {1};
  std::vector<int64_t> taken = {2};
  at::Tensor input = at::ones({1});
  at::Tensor output = at::ones({2});
  Group()
      ->getDefaultBackend()
      ->alltoall_base(output, input, taken, given)
      ->wait();
}

DIST_TEST(Mismatch, OfOneOfTheSendsThatAReceiveMayTake,
          Disagree({"a send of rank 2"}, 3)) {
  const WorkPtr send = Rank() == 0 ? nullptr : Send(0, at::ones({4L * Rank()}));
  Sync();
  (send ? send : ReceiveAny())->wait();
}

DIST_TEST(Mismatch, OnTheBareBackend, Disagree({"in the shape"})) {
  Tensors tensors = {at::ones({1 + Rank()})};
  Group()->getBackend(c10::kCPU)->allreduce(tensors)->wait();
}

DIST_TEST(Mismatch, InASubgroupNamesRanksOfTheWorld,
          Disagree({"in group \"group1\"",
                    "rank 2  broadcast  float32[4] from rank 2"},
                   3)) {
  const GroupPtr group = NewGroup({1, 2});
  Tensors tensors = {at::ones({4})};
  if (group) group->broadcast(tensors, {.rootRank = group->getRank()})->wait();
}

DIST_TEST(Mismatch, FailsThoughItIsSwallowed, Disagree({"call 1 "})) {
  for (int i = 0; i < 3; ++i) {
    try {
      AllReduce(at::ones({1 + Rank() + i}))->wait();
    } catch (const std::exception& error) {
      std::puts(error.what());
    }
  }
}

DIST_TEST(Mismatch, InNestedLabels, Disagree({"\"eval/a\"", "\"eval/b\""})) {
  const CallLabel outer("eval");
  {
    const CallLabel gone("gone");
  }
  const CallLabel inner(Rank() == 0 ? "a" : "b");
  Step();
}

DIST_TEST(Mismatch, BetweenALabelAndNone, Disagree({"in the label"})) {
  std::optional<CallLabel> label;
  if (Rank() == 0) label.emplace("loss");
  Step();
}

DIST_TEST(Mismatch, OfACallThatOnlyOneMakesAndLeaves,
          Disagree({"not all ranks made call 1", "finished without it"})) {
  if (Rank() == 0) AllReduce()->getFuture();
}

DIST_TEST(
    APeer, OutsideItsGroupIsNamed,
    Disagree({"rank 1 sent to peer 2, which is not in group \"group1\" of "
              "size 2",
              "rank 2 of the world is its member 1"},
             3)) {
  const GroupPtr group = NewGroup({1, 2});
  Tensors tensors = {at::ones({4})};
  if (Rank() == 1) group->send(tensors, 2, 0)->wait();
}

DIST_TEST(APeer, BelowZeroIsNamed, Disagree({"receive from peer -1"})) {
  if (Rank() == 0) Receive(-1)->wait();
}

DIST_TEST(APeer, ThatIsTheRankItselfIsNamed, Disagree({"which is itself"})) {
  Send(Rank())->wait();
}

DIST_TEST(ARoot, OutsideItsGroupIsNamed, Ranks(2)) {
  EXPECT_THAT([] { Broadcast(at::ones({4}), /*root=*/2); },
              testing::ThrowsMessage<c10::Error>(testing::HasSubstr(
                  "invalid root rank 2 in group \"world\" of size 2")));
}

DIST_TEST(NoMismatch, WhereAReceiveIsIntoAFlatBuffer, Ranks(2)) {
  const at::Tensor flat = at::zeros({8});
  (Rank() == 0 ? Send(1, RankValues({2, 4})) : Receive(0, flat))->wait();
  if (Rank() == 1) {
    EXPECT_THAT(flat.view({2, 4}), TensorEq(RankValues({2, 4}, {}, 0)));
  }
}

DIST_TEST(Mismatch, OfAFlatBufferOfAnotherDtype, Disagree({"in the dtype"})) {
  (Rank() == 0 ? Send(1, at::ones({2, 4}))
               : Receive(0, at::ones({8}, at::kInt)))
      ->wait();
}

DIST_TEST(Mismatch, OfAReceiveInATransposedShape, Disagree({"in the shape"})) {
  (Rank() == 0 ? Send(1, at::ones({2, 4})) : Receive(0, at::ones({4, 2})))
      ->wait();
}

// The mismatch is found by whichever rank calls second. The parameter is the
// rank that calls first.
class EitherFirst : public testing::TestWithParam<int> {
 protected:
  static void InTurn(const std::function<WorkPtr()>& call) {
    if (Rank() != GetParam()) Sync();
    const WorkPtr work = call();
    if (Rank() == GetParam()) Sync();
    work->wait();
  }
};
DIST_SUITE(EitherFirst,
           Disagree({"a send of rank 0 does not fit its receive on rank 1"}));
INSTANTIATE_TEST_SUITE_P(Mismatch, EitherFirst, testing::Values(0, 1));

TEST_P(EitherFirst, ASendThatIsTooLong) {
  InTurn([] { return Rank() == 0 ? Send(1, at::ones({64})) : Receive(0); });
}

TEST_P(EitherFirst, ASendThatIsTooShort) {
  InTurn([] { return Rank() == 0 ? Send(1, at::ones({1})) : Receive(0); });
}

TEST_P(EitherFirst, ASendToAReceiveFromAnyRank) {
  InTurn([] { return Rank() == 0 ? Send(1, at::ones({64})) : ReceiveAny(); });
}

TEST_P(EitherFirst, ASendWithAnotherLabel) {
  const CallLabel label(Rank() == 0 ? "keys" : "values");
  InTurn([] { return Rank() == 0 ? Send(1) : Receive(0); });
}

DIST_TEST(NoMismatch, AtDifferentCallSites, Ranks(2)) {
  Rank() == 0 ? Step() : static_cast<void>(AllReduce(at::ones({128}))->wait());
}

DIST_TEST(NoMismatch, WhereOnlyTheSenderHasALabel, Ranks(2)) {
  if (Rank() == 1) return static_cast<void>(Receive(0)->wait());
  const CallLabel label("activations");
  Send(1)->wait();
}

DIST_TEST(NoMismatch, WhereTagsSortTheMessages, Ranks(2)) {
  const Tensors both = {RankValues({2}), RankValues({5})};
  const WorkPtr first =
      Rank() == 0 ? Send(1, both[0], 7) : Receive(0, both[1], 8);
  const WorkPtr second =
      Rank() == 0 ? Send(1, both[1], 8) : Receive(0, both[0], 7);
  first->wait();
  second->wait();
  EXPECT_THAT(both[1], TensorEq(RankValues({5}, {}, 0)));
}

DIST_TEST(NoMismatch, WhereAReceiveOvertakesOneFromAnyRank, Ranks(2)) {
  const Tensors both = {RankValues({2}), RankValues({5})};
  if (Rank() == 0) {
    Sync();
    Send(1, both[1])->wait();
    Send(1, both[0])->wait();
    return;
  }
  const WorkPtr any = ReceiveAny(both[0]);
  const WorkPtr named = Receive(0, both[1]);
  Sync();
  named->wait();
  any->wait();
  EXPECT_EQ(any->sourceRank(), 0);
  EXPECT_THAT(both[1], TensorEq(RankValues({5}, {}, 0)));
}

DIST_TEST(NoMismatch, AfterASendThatTheBackendRefused, Ranks(2)) {
  if (Rank() == 1) return static_cast<void>(Receive(0)->wait());
  EXPECT_THROW(Send(1, at::ones({3, 2}).t()), c10::Error);
  Send(1)->wait();
}

DIST_TEST(NoMismatch, InLabelsWhereverACallbackRuns, Ranks(2)) {
  const CallLabel label("hook");
  if (Rank() == 1) Sync();
  const auto first = AllReduce()->getFuture();
  if (Rank() == 1) first->wait();
  const auto second = first->then(
      [](c10::ivalue::Future&) { return c10::IValue(AllReduce()->wait()); },
      c10::BoolType::get());
  if (Rank() == 0) Sync();
  second->waitAndThrow();
}

DIST_TEST(Allowing, ACallThatTheBackendRefusesOnOneRank, Ranks(2)) {
  if (Rank() == 0) {
    const Allow allow(kCollectiveMismatch);
    EXPECT_THROW(Broadcast(at::ones({4}), /*root=*/5), c10::Error);
  }
  Step();
}

DIST_TEST(Allowing, AMismatchLetsItReachTheBackend, Ranks(2)) {
  const at::Tensor tensor = Rank() == 0 ? at::ones({2, 3}) : at::ones({6});
  std::optional<Allow> allow;
  if (Rank() == 0) allow.emplace(kCollectiveMismatch);
  AllReduce(tensor)->wait();
  EXPECT_EQ(tensor.sum().item<int>(), 12);
}

DIST_TEST(Allowing, CoversOneKindAndEnds, Disagree({"call 2 "})) {
  const Allow other(kDeadlock);
  const at::Tensor tensor = Rank() == 0 ? at::ones({2, 3}) : at::ones({6});
  {
    const Allow allow(kCollectiveMismatch);
    AllReduce(tensor)->wait();
  }
  AllReduce(tensor)->wait();
}

TEST(Allowing, TakesOnlyTheCheckersKinds) {
  EXPECT_THROW(const Allow allow(kCrash), std::invalid_argument);
}

}  // namespace
}  // namespace lockstep::checker_test
