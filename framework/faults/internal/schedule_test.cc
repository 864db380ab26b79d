#include "lockstep/faults/internal/schedule.h"

#include <algorithm>
#include <random>
#include <set>

#include "gmock/gmock.h"
#include "lockstep/internal/base/mutations.h"

namespace lockstep::internal::inline faults {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::Field;
using ::testing::Optional;

TEST(FaultSiteText, MeansWhatItMeantInEveryRelease) {
  for (const auto& [site, text] : {std::pair(FaultSite{1, 30}, "r1.fault30"),
                                   {FaultSite{0, 2, 3}, "r0.fault2.phase3"}}) {
    EXPECT_EQ(FaultSiteText(site), text);
    EXPECT_THAT(ParseFaultSite(text), Optional(site));
  }
  for (const char* text : {"", "r1", "r1.fault0", "r-1.fault1", "r1.fault1.2",
                           "r1.fault1,r0.start", "r1.after1"})
    EXPECT_EQ(ParseFaultSite(text), std::nullopt) << text;
}

TEST(ScheduleText, MeansWhatItMeantInEveryRelease) {
  const Schedule schedule = {{0, MomentKind::kStart},
                             {1, MomentKind::kBeforeCall, 2},
                             {2, MomentKind::kAfterCall, 30},
                             {3, MomentKind::kAfterSync, 4},
                             {10, MomentKind::kPoint, 5}};
  const std::string text = "r0.start,r1.before2,r2.after30,r3.sync4,r10.point5";
  EXPECT_EQ(ScheduleText(schedule), text);
  EXPECT_THAT(ParseSchedule(text), Optional(schedule));
  EXPECT_THAT(
      ParseSchedule(" R0.Start, r1.BEFORE2 ,r2.after30,r3.sync4,r10.point5,"),
      Optional(schedule));
}

TEST(ParseSchedule, RefusesWhatIsNone) {
  for (const char* text : {"", ",", "r0", "0.after1", "r-1.start", "r0.after",
                           "r0.after0", "r0.start2", "r0.late1"}) {
    EXPECT_EQ(ParseSchedule(text), std::nullopt) << text;
  }
  EXPECT_EQ(ParseSchedule(ScheduleText(Schedule(kMaxHolds + 1))), std::nullopt);
}

TEST(ParseSchedule, TakesOnlyWhatReadsBackTheSame) {
  std::mt19937 random(1);
  int taken = 0;
  for (int i = 0; i < 20000; ++i) {
    const auto schedule =
        ParseSchedule(Mutate("r0.start,r11.before22,r2.point30", random));
    if (!schedule) continue;
    ++taken;
    ASSERT_EQ(ParseSchedule(ScheduleText(*schedule)), schedule);
  }
  EXPECT_GT(taken, 100);
}

TEST(MakeSchedule, MakesEachRankTheStragglerFirst) {
  const std::vector<EventCounts> ranks = {{.calls = 2},
                                          {.syncs = 1, .points = 1}};
  EXPECT_EQ(ScheduleText(MakeSchedule(0, ranks, 7)),
            "r0.after1,r0.after2,r0.before1,r0.before2,r0.start");
  EXPECT_EQ(ScheduleText(MakeSchedule(1, ranks, 7)),
            "r1.sync1,r1.point1,r1.start");
}

TEST(MakeSchedule, HoldsALongRunAtBothEndsAndStaysWithinTheLimit) {
  const Schedule schedule = MakeSchedule(0, {{1000000, 1000, 1000}}, 7);
  EXPECT_LE(schedule.size(), kMaxHolds);
  EXPECT_THAT(schedule, Contains(Hold{0, MomentKind::kAfterCall, 1}));
  EXPECT_THAT(schedule, Contains(Hold{0, MomentKind::kAfterCall, 1000000}));
}

TEST(MakeSchedule, FollowsTheSeed) {
  const std::vector<EventCounts> ranks(3, {.calls = 9});
  std::set<std::string> texts;
  for (const uint64_t seed :
       {uint64_t{1}, uint64_t{2}, uint64_t{1} << 40 | 1}) {
    for (int index = 3; index < 23; ++index) {
      const Schedule schedule = MakeSchedule(index, ranks, seed);
      EXPECT_EQ(schedule, MakeSchedule(index, ranks, seed));
      EXPECT_THAT(schedule, Each(Field(&Hold::number, testing::Le(9))));
      texts.insert(ScheduleText(schedule));
    }
  }
  EXPECT_GT(texts.size(), 55);
}

TEST(Shrink, FindsExactlyTheHoldsThatMatter) {
  std::mt19937 random(2);
  for (int round = 0; round < 500; ++round) {
    Schedule all;
    Schedule needed;
    for (int number = 1 + static_cast<int>(random() % 129); number > 0;
         --number) {
      all.push_back({0, MomentKind::kAfterCall, number});
      if (random() % 50 == 0) needed.push_back(all.back());
    }
    size_t runs = 0;
    const auto fails = [&](const Schedule& schedule) -> std::optional<bool> {
      ++runs;
      return std::ranges::all_of(needed, [&](const Hold& hold) {
        return std::ranges::count(schedule, hold) > 0;
      });
    };
    ASSERT_EQ(Shrink(all, fails), needed);
    ASSERT_LE(runs, 1 + 24 * needed.size());
  }
}

TEST(Shrink, KeepsWhatStillFailedWhenItIsCutShort) {
  const Schedule all = {{0}, {1}, {2}, {3}};
  std::vector<std::optional<bool>> answers = {std::nullopt, true, false};
  EXPECT_EQ(Shrink(all,
                   [&](const Schedule& /*fewer*/) {
                     const std::optional<bool> answer = answers.back();
                     answers.pop_back();
                     return answer;
                   }),
            Schedule({{0}, {1}}));
}

}  // namespace
}  // namespace lockstep::internal::inline faults
