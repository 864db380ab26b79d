// Tests worlds with ReuseRanks().

#include <string>
#include <utility>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Not;
using ::testing::SizeIs;

class Reuse : public EachStartMethod {
 protected:
  static Outcome With(const std::string& trouble,
                      Arguments arguments = {"--lockstep_live_output"}) {
    return RunCases("runner_subject", "Reused.*/2ranks", std::move(arguments),
                    {{"TROUBLE", trouble}});
  }
};

LOCKSTEP_FOR_EACH_START_METHOD(Reuse);

TEST_P(Reuse, StartsRanksOncePerKindOfWorld) {
  const internal::PrivateDir dir = NewDir();
  const std::filesystem::path xml = dir.path() / "report.xml";
  const Outcome outcome =
      RunCases("runner_subject", "Reused.*", {"--lockstep_live_output"},
               {{"XML_OUTPUT_FILE", xml}});
  EXPECT_THAT(outcome, Passes());
  EXPECT_THAT(outcome.Passed(), SizeIs(10));
  EXPECT_EQ(outcome.Count("2 fresh ranks"), 1);
  EXPECT_EQ(outcome.Count("3 fresh ranks"), 1);
  EXPECT_EQ(outcome.Count("torn down"), 2);
  EXPECT_EQ(XPath(xml,
                  "concat(count(//property), ' ', "
                  "//testcase[@name='Case/3/3ranks']//@value)"),
            "10 4");
}

TEST_P(Reuse, GivesTheCaseAfterAnyFailureFreshRanks) {
  for (const auto& [trouble, kind] :
       Variables{{"failure", "assertion"},
                 {"crash", "crash"},
                 {"hang", "timeout"},
                 {"lone skip", "skip-mismatch"}}) {
    const Outcome outcome = With(trouble);
    EXPECT_THAT(
        outcome,
        AllOf(FailsWith({kind}),
              Says("had run 2 cases before, from Reused.Case/0/2ranks")));
    EXPECT_THAT(outcome.Failed(), ElementsAre("Reused.Case/2/2ranks"));
    EXPECT_EQ(outcome.Count("fresh ranks"), 2) << trouble;
  }
}

TEST_P(Reuse, ShowsOnlyTheOutputOfTheCaseThatFailed) {
  EXPECT_THAT(With("failure", {}),
              AllOf(Says("in case 2"), Not(Says("in case 1"))));
}

TEST_P(Reuse, GoesOnAfterASkipUnlessThatFails) {
  EXPECT_EQ(With("skip").Count("fresh ranks"), 1);
  EXPECT_EQ(With("skip", {"--lockstep_live_output", "--lockstep_require=all"})
                .Count("fresh ranks"),
            2);
}

TEST_P(Reuse, TearsDownRanksThatCannotStay) {
  const Outcome slow = With("slow skip");
  EXPECT_THAT(slow, Passes());
  EXPECT_EQ(slow.Count("torn down"), 2);
  const Outcome set_up = With("set-up");
  EXPECT_THAT(set_up, AllOf(Passes(), Says("has used SharedDir() or Store()")));
  EXPECT_EQ(set_up.Count("torn down"), 5);
}

TEST_P(Reuse, LetsNoExpectedFailureHideAnEarlierOne) {
  EXPECT_THAT(RunCases("runner_subject", "Hidden.*"), FailsWith({"leak"}));
}

TEST_P(Reuse, BlamesTheLastCaseForTheEndOfItsRanks) {
  for (const char* trouble : {"teardown", "exit"})
    EXPECT_THAT(With(trouble).Failed(), ElementsAre("Reused.Case/4/2ranks"));
}

TEST_P(Reuse, CanBeTurnedOffAndGivesWayToExploring) {
  EXPECT_EQ(With("", {"--lockstep_live_output", "--lockstep_reuse=off"})
                .Count("fresh ranks"),
            5);
  EXPECT_EQ(With("", {"--lockstep_live_output", "--lockstep_explore=1"})
                .Count("fresh ranks"),
            10);
}

TEST_P(Reuse, TakesAnyOrder) {
  const Outcome outcome = RunCases(
      "runner_subject", "Reused.*",
      {"--gtest_shuffle", "--gtest_random_seed=1", "--gtest_repeat=2"});
  EXPECT_THAT(outcome, Passes());
  EXPECT_THAT(outcome.Passed(), SizeIs(20));
}

TEST_P(Reuse, NeedsTheSameKindOfWorld) {
  EXPECT_THAT(RunCases("runner_subject", "Mixed.*"), Passes());
}

TEST_P(Reuse, KeepsTheGroupAndRenewsAllElse) {
  const Outcome outcome =
      RunCases("cluster_subject", "Reused.*", {"--lockstep_live_output"});
  EXPECT_THAT(outcome, Passes());
  EXPECT_EQ(outcome.Count("fresh ranks"), 1);
}

TEST_P(Reuse, EndsWithAGroupThatIsOutOfOrder) {
  const Outcome outcome = RunCases("cluster_subject", "Spoilt.*");
  EXPECT_THAT(outcome, FailsWith({"deadlock"}));
  EXPECT_THAT(outcome.Failed(), ElementsAre("Spoilt.ByAnUnansweredCall"));
}

}  // namespace
}  // namespace lockstep::e2e
