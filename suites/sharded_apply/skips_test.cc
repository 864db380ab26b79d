// Where the suite cannot run, it skips and says why.

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

constexpr char kSuite[] = "suites/sharded_apply/described";

TEST(TheSuite, SkipsAsAWholeWithoutDistributedSupport) {
  const Outcome outcome =
      RunProgram(kSuite, {}, {{"MACHINE", "not distributed"}});
  EXPECT_TRUE(outcome.status.ok());
  EXPECT_THAT(outcome.Passed(), IsEmpty());
  EXPECT_THAT(outcome.Skipped(), AllOf(Contains(HasSubstr("Checkpoints.")),
                                       Contains(HasSubstr("BothModels."))));
  EXPECT_EQ(outcome.Count("needs a LibTorch built with distributed support"),
            outcome.Skipped().size() + outcome.Count(" tests: ") +
                outcome.Count(" test: "))
      << "once for each test, and once for each line of the summary";
}

TEST(TheSuite, SkipsOnlyItsSpawningTestsUnderASanitizer) {
  const Outcome outcome =
      RunProgram(kSuite, {"--gtest_filter=*Spawned*:*FillsEvery*/2ranks*gloo"},
                 {{"MACHINE", "address sanitizer"}});
  EXPECT_THAT(outcome,
              AllOf(Passes(), Says("needs a build without AddressSanitizer")));
  EXPECT_THAT(outcome.Skipped(),
              AllOf(Not(IsEmpty()), Each(HasSubstr("Spawned"))));
  EXPECT_THAT(outcome.Passed(), Each(Not(HasSubstr("Spawned"))));
}

}  // namespace
}  // namespace lockstep::e2e
