#include "lockstep/harness/internal/supervisor/verdict/policy.h"

#include <csignal>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record_builder.h"

namespace lockstep::internal::inline verdict {
namespace {

constexpr absl::Duration kNever = absl::InfiniteDuration();

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Optional;

template <typename... Ranks>
auto LetsPass(Ranks... ranks) {
  return Optional(FieldsAre(ElementsAre(ranks...), ""));
}

TEST(PassBarrier, WaitsForEveryLivingRank) {
  EXPECT_THAT(PassBarrier(TestRecordBuilder(2).Waits(0).Waits(1).record()),
              LetsPass(0, 1));
  EXPECT_FALSE(PassBarrier(TestRecordBuilder(2).Waits(0).record()));
  EXPECT_FALSE(
      PassBarrier(TestRecordBuilder(2).Waits(0).Waits(1).Ends(1).record()));
}

TEST(PassBarrier, TellsRanksThatMadeDifferentCalls) {
  EXPECT_THAT(
      PassBarrier(
          TestRecordBuilder(2).Waits(0, "A()").Waits(1, "B()").record()),
      Optional(
          FieldsAre(ElementsAre(0, 1),
                    HasSubstr("rank 0 called A() and rank 1 called B()"))));
}

TEST(PassBarrier, PairsPhasesOnlyWhileNoRankHasBrokenOff) {
  TestRecordBuilder builder(2);
  builder.Waits(0);
  EXPECT_THAT(
      PassBarrier(TestRecordBuilder(builder).TearsDown(1).Waits(1).record()),
      LetsPass(0, 1));
  builder.Throws(1, "x").TearsDown(1).Waits(1);
  EXPECT_FALSE(PassBarrier(builder.record()));
  EXPECT_THAT(PassBarrier(builder.TearsDown(0).record()), LetsPass(0, 1));
}

TEST(PassBarrier, LetsASubgroupPassWhateverTheOthersDo) {
  TestRecordBuilder builder(3);
  EXPECT_FALSE(PassBarrier(builder.Waits(1, "A()", {1, 2}).record()));
  EXPECT_THAT(PassBarrier(builder.Waits(2, "A()", {1, 2}).record()),
              LetsPass(1, 2));
  EXPECT_THAT(PassBarrier(builder.Waits(0).record()), LetsPass(1, 2));
}

TEST(PassBarrier, TellsRanksThatWaitForEachOtherInDifferentSubgroups) {
  TestRecordBuilder builder(4);
  builder.Waits(0, "A()", {0, 1}).Waits(1, "A()", {1, 2});
  EXPECT_FALSE(PassBarrier(builder.record())) << "rank 2 may yet come";
  EXPECT_THAT(
      PassBarrier(builder.Waits(2, "A()", {0, 2}).record()),
      Optional(FieldsAre(ElementsAre(0, 1, 2),
                         HasSubstr("rank 2 called A() among ranks 0,2"))));
}

TEST(PassBarrier, IgnoresRanksThatDoNotExist) {
  EXPECT_THAT(
      PassBarrier(TestRecordBuilder(2).Waits(1, "A()", {-1, 1, 2}).record()),
      LetsPass(1));
}

TEST(GiveUpTime, NeverComesWhileTheTestMayGoOn) {
  EXPECT_EQ(GiveUpTime(TestRecordBuilder(2).Finishes(0).record()), kNever);
  EXPECT_EQ(GiveUpTime(TestRecordBuilder(2).Fails(0, "not fatal").record()),
            kNever);
  EXPECT_EQ(GiveUpTime(TestRecordBuilder(2).Skips(0).Leaves(0).record()),
            kNever);
  EXPECT_EQ(
      GiveUpTime(TestRecordBuilder(2).Throws(0, "x").Throws(1, "x").record()),
      kNever)
      << "they may tear down together";
}

TEST(GiveUpTime, ComesAGraceAfterARankIsLost) {
  for (const TestRecordBuilder& builder :
       {TestRecordBuilder(2).Throws(0, "x"),
        TestRecordBuilder(2).Fails(0, "x").Finishes(0),
        TestRecordBuilder(2).Ends(0),
        TestRecordBuilder(2).Ends(0, ExitStatus::Killed(SIGSEGV))}) {
    EXPECT_EQ(GiveUpTime(builder.record()), builder.now() + kGracePeriod);
  }
}

TEST(GiveUpTime, IsPutOffByNewsButNotForEver) {
  TestRecordBuilder builder(4);
  const absl::Duration loss = builder.Throws(0, "x").now();
  builder.Pauses(absl::Milliseconds(100)).Throws(1, "x");
  EXPECT_EQ(GiveUpTime(builder.record()), builder.now() + kGracePeriod);
  builder.Pauses(absl::Milliseconds(300)).Throws(2, "x");
  EXPECT_EQ(GiveUpTime(builder.record()), loss + kLongestGrace);
}

TEST(GiveUpTime, IsNowIfTheRestWaitAtAHopelessBarrier) {
  EXPECT_EQ(GiveUpTime(TestRecordBuilder(2).Waits(1).Ends(0).record()),
            absl::ZeroDuration());
  EXPECT_EQ(
      GiveUpTime(TestRecordBuilder(2).Waits(1).Skips(0).Finishes(0).record()),
      absl::ZeroDuration());
}

TEST(EarlyExitTime, ComesOnlyForARankThatSkipped) {
  TestRecordBuilder builder(2);
  builder.Finishes(0).Skips(1).Finishes(1);
  EXPECT_EQ(EarlyExitTime(builder.record().ranks[0], builder.record()), kNever);
  EXPECT_EQ(EarlyExitTime(builder.record().ranks[1], builder.record()),
            builder.now() + kGracePeriod);
}

TEST(FitForAnotherCase, NeedsAllRanksAliveAtTheEndOfAPassedCase) {
  TestRecordBuilder builder(2);
  EXPECT_FALSE(FitForAnotherCase(builder.FinishesCase(0).record()));
  EXPECT_TRUE(FitForAnotherCase(builder.FinishesCase(1).record()));
  for (const TestRecordBuilder& spoilt :
       {TestRecordBuilder(builder).Fails(0, "x"),
        TestRecordBuilder(builder).Skips(0),
        TestRecordBuilder(builder).Faults(0, SIGSEGV),
        TestRecordBuilder(builder).Ends(0),
        TestRecordBuilder(builder).Finishes(0)}) {
    EXPECT_FALSE(FitForAnotherCase(spoilt.record()));
  }
}

TEST(MustTearDown, OnlyOnceTheRanksCannotAllBeKept) {
  TestRecordBuilder builder(3);
  builder.FinishesCase(0);
  EXPECT_FALSE(MustTearDown(builder.record(), builder.now()));
  EXPECT_TRUE(MustTearDown(TestRecordBuilder(builder).Finishes(1).record(),
                           builder.now()));
  builder.Skips(1).FinishesCase(1);
  EXPECT_FALSE(MustTearDown(builder.record(), builder.now()));
  EXPECT_TRUE(MustTearDown(builder.record(), builder.now() + kGracePeriod));
}

TEST(ProcessAllowance, IsAsTheManualSays) {
  EXPECT_EQ(ProcessAllowance(20, Backend::kGloo, false), absl::Seconds(4));
  EXPECT_EQ(ProcessAllowance(2, Backend::kGloo, true), absl::Seconds(5));
  EXPECT_EQ(ProcessAllowance(20, Backend::kNccl, false), absl::Seconds(61));
}

TEST(LatestDeadline, LeavesTimeBeforeBazelsKill) {
  const auto spare = [](absl::Duration left) {
    const absl::Duration kill = absl::Hours(1) + left;
    return kill - LatestDeadline(absl::Hours(1), kill);
  };
  EXPECT_EQ(spare(absl::Seconds(60)), absl::Seconds(5));
  EXPECT_EQ(spare(absl::Seconds(6)), absl::Seconds(2));
  EXPECT_EQ(spare(absl::ZeroDuration()), absl::Milliseconds(500));
  EXPECT_EQ(LatestDeadline(absl::Hours(1), kNever), kNever);
}

}  // namespace
}  // namespace lockstep::internal::inline verdict
