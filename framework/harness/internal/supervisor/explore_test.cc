#include "lockstep/harness/internal/supervisor/explore.h"

#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record_builder.h"

namespace lockstep::internal::inline supervisor {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// Returns the notes or the error of an exploration. Each letter of `runs` says
// whether one run passes, fails, skips or is interrupted. The last letter
// applies to all later runs.
std::vector<std::string> NotesOn(std::string runs) {
  const auto run =
      [&](const Variation& variation) -> absl::StatusOr<RunResult> {
    const Schedule& schedule = variation.holds;
    const char letter = runs.front();
    if (runs.size() > 1) runs.erase(0, 1);
    TestRecordBuilder builder(2);
    if (letter == 'f') builder.Fails(0, "wrong");
    TestRecord record = builder.Leaves(0).Leaves(1).record();
    for (RankRecord& rank : record.ranks) {
      if (letter == 's') rank.skip.emplace();
    }
    if (letter == 'i') record.error = {.message = "it was interrupted"};
    for (RankRecord& rank : record.ranks) rank.event_counts.calls = 4;
    record.injection_plan.holds = schedule;
    for (int i = 0; i < std::ssize(schedule); ++i)
      record.injections.push_back({.request = {.is_hold = true, .index = i}});
    return RunResult{.record = record, .verdict = Judge(record)};
  };
  const absl::StatusOr<RunResult> result =
      Explore(5, 1, /*also_spawn=*/true, run);
  if (!result.ok()) return {std::string(result.status().message())};
  return result->notes;
}

TEST(Explore, BlamesNoDelayForAFailureThatDoesNotComeAgain) {
  EXPECT_THAT(NotesOn("ppfp"),
              AllOf(Contains(AllOf(HasSubstr("0 of 3"), HasSubstr("chance"))),
                    Not(Contains(HasSubstr("fails when")))));
}

TEST(Explore, FindsNothingInAnInterruptedRun) {
  EXPECT_THAT(NotesOn("ppi"), ElementsAre("that was at schedule 2 of 5"));
}

TEST(Explore, EndsWithARunOfSpawnedRanks) {
  EXPECT_THAT(NotesOn("ppppppf"), ElementsAre(HasSubstr("with spawned ranks")));
}

TEST(Explore, DoesNotCountARunThatSkipsAsPassed) {
  EXPECT_THAT(NotesOn("ppsp"),
              ElementsAre(HasSubstr("skipped under schedule 2")));
  EXPECT_THAT(NotesOn("pppppps"),
              ElementsAre(HasSubstr("skipped with spawned")));
}

TEST(Explore, SaysWhatCutShrinkingShort) {
  EXPECT_THAT(NotesOn("pfi"), Contains(AllOf(HasSubstr("may not matter"),
                                             HasSubstr("it was interrupted"))));
}

}  // namespace
}  // namespace lockstep::internal::inline supervisor
