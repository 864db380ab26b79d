// Tests the exploration and replay of schedules, and fault plans that go wrong.

#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Not;

class Exploring : public EachStartMethod {};

LOCKSTEP_FOR_EACH_START_METHOD(Exploring);

Outcome Select(const std::string& filter, const Variables& variables = {}) {
  return RunProgram("timing_subject", {"--gtest_filter=" + filter}, variables);
}

TEST_P(Exploring, FindsARaceAndShrinksItToOneDelay) {
  EXPECT_THAT(RunCases("timing_subject", "Race.Plain"), Passes());
  EXPECT_THAT(
      RunCases("timing_subject", "Race.Plain", {"--lockstep_explore=20"}),
      AllOf(FailsWith({"assertion"}),
            Says("fails when rank 1 is late after Sync() 2\n"),
            Says("found in schedule 2 of 20"), Says("failed again in 3 of 3"),
            Says("--lockstep_seed=1234:r1.sync2 ")));
}

TEST_P(Exploring, ASeedReplaysItsSchedule) {
  EXPECT_THAT(
      RunCases("timing_subject", "Race.Plain", {"--lockstep_seed=7:r1.point2"}),
      AllOf(FailsWith({"assertion"}),
            Says("replayed: rank 1 is late at point 2 (<saving>)"),
            Says("--lockstep_seed=7:r1.point2 ")));
}

TEST(Exploration, IsAnOptionOfOneTestThatTheFlagReplaces) {
  EXPECT_THAT(Select("Race.Explored"), FailsWith({"assertion"}));
  EXPECT_THAT(Select("Race.Explored", {{"LOCKSTEP_EXPLORE", "0"}}), Passes());
  EXPECT_THAT(Select("Race.Expected").Passed(), ElementsAre("Race.Expected"));
  EXPECT_THAT(Select("Race.Expected", {{"LOCKSTEP_EXPLORE", "0"}}).Skipped(),
              ElementsAre("Race.Expected"));
}

TEST(Exploration, FailsIfASeedReplaysNothing) {
  EXPECT_THAT(Select("Correct.Meets", {{"LOCKSTEP_SEED", "1:r9.after4"}}),
              AllOf(FailsWith({"error"}), Says("no rank came to a delay")));
  EXPECT_THAT(
      Select("Correct.Meets", {{"LOCKSTEP_SEED", "1:r0.fault1"}}),
      AllOf(FailsWith({"error"}), Says("has none with BeforeEachCall()")));
  EXPECT_THAT(Select("Renamed.Since", {{"LOCKSTEP_SEED", "1:r0.start"}}),
              AllOf(FailsWith({"error"}), Says("selects no distributed test")));
  EXPECT_THAT(Select("Correct.Meets", {{"LOCKSTEP_SEED", "1:r0.start"},
                                       {"GTEST_TOTAL_SHARDS", "2"},
                                       {"GTEST_SHARD_INDEX", "1"}}),
              AllOf(Exited(0), Says("0 tests")));
  EXPECT_THAT(Select("Wrong.Always", {{"LOCKSTEP_SEED", "1:r9.after4"}}),
              AllOf(FailsWith({"assertion"}), Says("no rank came to a delay")));
  EXPECT_THAT(
      Select("Correct.Meets", {{"LOCKSTEP_SEED", "1:r0.start,r9.after4"}}),
      AllOf(Passes(), Says("no rank came to 1 of the seed's 2 delays")));
}

TEST(Exploration, BlamesNoScheduleForAPlainFailure) {
  EXPECT_THAT(Select("Wrong.Always", {{"LOCKSTEP_EXPLORE", "9"}}),
              AllOf(FailsWith({"assertion"}), Not(Says("schedule")),
                    Says("--lockstep_seed=1234\n")));
}

TEST(Exploration, DoesNotCountItsDelaysAgainstTheTimeout) {
  const internal::PrivateDir dir = NewDir();
  const std::filesystem::path xml = dir.path() / "report.xml";
  EXPECT_THAT(
      Select("Correct.Polls", {{"LOCKSTEP_EXPLORE", "2"},
                               {"GTEST_OUTPUT", "xml:" + xml.native()}}),
      Passes());
  EXPECT_EQ(XPath(xml, "string(//property[@name='lockstep_schedules']/@value)"),
            "2");
}

TEST(Exploration, ShowsProgressAndIsNoPassIfTimeRunsOut) {
  const Outcome outcome =
      Select("Correct.Meets",
             {{"LOCKSTEP_EXPLORE", "1000000"}, {"TEST_TIMEOUT", "8"}});
  EXPECT_THAT(outcome.Failed(), ElementsAre("Correct.Meets"));
  EXPECT_THAT(outcome, AllOf(Says("of 1000000 schedules have passed"),
                             Says("Bazel's timeout"), Not(Says("fails when")),
                             Not(Says("found in"))));
}

TEST(Exploration, KeepsTheLogOfOneRun) {
  const internal::PrivateDir dir = NewDir();
  EXPECT_THAT(Select("Correct.Meets", {{"LOCKSTEP_EXPLORE", "3"},
                                       {"LOCKSTEP_OUTPUT_DIR", dir.path()}}),
              Passes());
  EXPECT_EQ(ReadFile(dir.path() / "Correct.Meets/rank1.log"),
            "rank 1 ran under \"\"\n");
}

TEST(Exploration, AlsoSpawnsTheRanksUnlessItIsToldToFork) {
  EXPECT_THAT(
      Select("Wrong.IfSpawned"),
      AllOf(FailsWith({"assertion"}), Says("the run with spawned ranks"),
            Says("--lockstep_start=spawn")));
  EXPECT_THAT(Select("Wrong.IfSpawned", {{"LOCKSTEP_START", "fork"}}),
              Passes());
}

TEST(ExpectedTimeout, IsNotMetByBazels) {
  EXPECT_THAT(
      Select("Wrong.AsItNeverTimesOut", {{"TEST_TIMEOUT", "4"}}).Failed(),
      ElementsAre("Wrong.AsItNeverTimesOut"));
}

TEST(Faults, MustLeaveASurvivor) {
  EXPECT_THAT(Select("Wrong.WithoutASurvivor"),
              AllOf(FailsWith({"error"}), Says("faults ended every rank")));
}

TEST(Faults, ThatMakeNoSenseAreRefused) {
  for (const auto& [name, words] :
       Variables{{"Bad.Rank",
                  "cannot kill rank 2 before call 1: the ranks are 0 to 1"},
                 {"Bad.Number", "count from 1"},
                 {"Bad.Delay", "Use Fault::Freeze()"},
                 {"Bad.Death", "ExpectDeath() names rank -1"},
                 {"Bad.Then", "the size in Then() is 0"},
                 {"Bad.Phase", "has no Then()"},
                 {"Bad.RankOfAPhase", "in phase 1: the ranks are 0 to 1"},
                 {"Bad.EachRank", "kEachRank needs BeforeEachCall()"},
                 {"Bad.TwoSweeps", "several faults at each call"},
                 {"Wrong.WithoutACallToFail",
                  "never fired: kill each rank before each call"},
                 {"Bad.Schedules", "Explore() is -1"}}) {
    EXPECT_THAT(Select(name), AllOf(FailsWith({"error"}), Says(words)));
  }
}

TEST(Faults, MustFireAlsoInATestThatIsToFail) {
  for (const char* name : {"Wrong.BeforeItsFault", "Wrong.BeforeItsLaterPhase",
                           "Wrong.BeforeItsSweep"}) {
    EXPECT_THAT(Select(name),
                AllOf(FailsWith({"assertion", "error"}), Says("never fired")));
  }
}

}  // namespace
}  // namespace lockstep::e2e
