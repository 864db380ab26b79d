// Tests the recorders of several ranks on one table, in one process.

#include "lockstep/check/internal/common/comparing_recorder.h"

#include <deque>

#include "gmock/gmock.h"
#include "lockstep/check/internal/common/mismatch.h"
#include "lockstep/check/internal/rank/in_flight_call.h"
#include "lockstep/check/internal/supervisor/deadlock.h"

namespace lockstep::internal::inline check {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr int kRanks = 3;

Call Collective(const std::string& tensors = "float32[4]") {
  return {.signature = {.op = "allreduce", .tensors = tensors},
          .needs_peers = true};
}

Call Transfer(Side side, int peer, const std::string& tensors = "float32[4]",
              int tag = 0) {
  return {.signature = {.tensors = tensors},
          .side = side,
          .peer = peer,
          .tag = tag,
          .needs_peers = true};
}

class Ranks : public testing::Test {
 protected:
  Ranks() {
    for (int rank = 0; rank < kRanks; ++rank) {
      group_ = ranks_
                   .emplace_back(*SharedCallTable::Map(file_), rank, kRanks,
                                 [this](const Finding& finding) {
                                   findings_.push_back(finding);
                                 })
                   .Join("world", {0, 1, 2});
    }
  }

  Call Post(int rank, Call call) {
    ranks_[rank].Annotate(group_, call);
    ranks_[rank].Post(call);
    return call;
  }

  void Await(int rank, const Call& call, bool timed = false) {
    ranks_[rank].BeginWait(Post(rank, call), /*thread=*/1, timed);
    states_[rank].may_act = false;
  }

  CallTableSnapshot Now() const {
    return CallTableSnapshot::Parse(table_.ReadAll(), kRanks);
  }
  std::vector<int> Stuck() const { return StuckRanks(Now(), states_); }

  const Fd file_ = *SharedCallTable::Create(size_t{1} << 20);
  const SharedCallTable table_ = *SharedCallTable::Map(file_);
  std::deque<ComparingRecorder> ranks_;
  uint64_t group_ = 0;
  std::vector<Finding> findings_;
  std::vector<RankState> states_{kRanks};
};

TEST_F(Ranks, NeedNoMoreMemoryForAMillionCalls) {
  char buffer[16] = {};
  char shadow[16];
  size_t early = 0;
  Call annotated[kRanks];
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks_[rank].Annotate(group_, annotated[rank] = Collective());
  }
  for (int round = 0; table_.calls() < 1'000'000; ++round) {
    for (int rank = 0; rank < kRanks; ++rank) {
      Call call = annotated[rank];
      // Each round has a tag of its own.
      if (round % 2 == 1 && rank < 2) {
        call.side = rank == 0 ? Side::kSend : Side::kReceive;
        call.peer = 1 - rank;
        call.tag = round;
      } else if (round % 2 == 1) {
        continue;
      }
      const auto in_flight =
          InFlightCall::Start(ranks_[rank], call,
                              {{.region = Region(buffer, 16, {}, {}),
                                .written = true,
                                .shadow = shadow,
                                .moved = [] { return false; }}});
      ranks_[rank].Remove(ranks_[rank].BeginWait(in_flight->call(), 1, false));
      in_flight->Complete();
    }
    if (round == 100) early = table_.bytes_in_use();
  }
  EXPECT_EQ(table_.bytes_in_use(), early);
  EXPECT_THAT(findings_, IsEmpty());
}

TEST_F(Ranks, AreRefusedOnceTheTableIsFull) {
  EXPECT_THROW(while (true) Post(0, Collective()), RefusedCall);
  EXPECT_THAT(findings_.at(0).sentence, HasSubstr("than the checker can hold"));
}

TEST_F(Ranks, ThatComeAfterAMismatchAreRefusedAndShown) {
  Post(0, Collective());
  EXPECT_THROW(Post(1, Collective("int32[4]")), RefusedCall);
  EXPECT_THROW(Post(2, Collective()), RefusedCall);
  ASSERT_EQ(findings_.size(), 2);
  EXPECT_TRUE(findings_[1].is_secondary);
  AddRowsOfAllMembers(Now(), findings_[0]);
  EXPECT_EQ(findings_[0].rows.at(2).arguments, "float32[4]");
}

TEST_F(Ranks, AreComparedWithAllWhereOneWasAllowedToDiffer) {
  Call allowed_to_differ = Collective();
  ranks_[0].Annotate(group_, allowed_to_differ);
  allowed_to_differ.allowed = ~0U;
  ranks_[0].Post(allowed_to_differ);
  Post(1, Collective("int32[4]"));
  EXPECT_THROW(Post(2, Collective("int32[5]")), RefusedCall);
}

TEST_F(Ranks, LearnWhomAReceiveFromAnyRankMet) {
  const Call any = Post(0, Transfer(Side::kReceive, kAnyRank));
  Post(1, Transfer(Side::kSend, 0));
  Post(2, Transfer(Side::kSend, 0, "float32[2]"));
  EXPECT_THROW(ranks_[0].NoteSource(any, 2), RefusedCall);
}

TEST_F(Ranks, DoNotPairWithAReceiveThatWasGivenUp) {
  ranks_[0].Withdraw(Post(0, Transfer(Side::kReceive, 1, "float32[2]")));
  Post(1, Transfer(Side::kSend, 0));
  Post(0, Transfer(Side::kReceive, 1));
  EXPECT_THAT(Now().open, IsEmpty());
}

TEST_F(Ranks, AreStuckOnlyOnceNobodyCanHelp) {
  Await(0, Transfer(Side::kReceive, kAnyRank));
  Await(1, Transfer(Side::kReceive, 0));
  EXPECT_THAT(Stuck(), IsEmpty());
  states_[2] = {.may_act = false, .barrier = "Sync()"};
  EXPECT_THAT(Stuck(), ElementsAre(0, 1, 2));
}

TEST_F(Ranks, AreNotStuckBehindAWaitThatTimesOut) {
  Await(0, Transfer(Side::kReceive, 1));
  Await(1, Transfer(Side::kReceive, 2));
  Await(2, Transfer(Side::kReceive, 0), /*timed=*/true);
  EXPECT_THAT(Stuck(), IsEmpty());
}

TEST_F(Ranks, AreNotStuckInCallsThatHaveMet) {
  for (int rank = 0; rank < kRanks; ++rank) Await(rank, Collective());
  EXPECT_THAT(Stuck(), IsEmpty());
}

TEST_F(Ranks, AreStuckInACallThatMayCompleteOnlyWhenAllIsQuiet) {
  Call broadcast = Collective();
  broadcast.needs_peers = false;
  Await(0, broadcast);
  Await(1, broadcast);
  states_[2] = {.may_act = false, .finished = true};
  states_[0].quiet = true;
  EXPECT_THAT(Stuck(), IsEmpty());
  states_[1].quiet = true;
  EXPECT_THAT(Stuck(), ElementsAre(0, 1));
}

}  // namespace
}  // namespace lockstep::internal::inline check
