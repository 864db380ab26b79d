// Tests ranks that hang, and checks that nothing is left when a run ends.

#include <csignal>
#include <filesystem>
#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;

Outcome RunCase(const std::string& name, const Variables& variables = {}) {
  Outcome outcome =
      RunProgram("failing_subject", {"--gtest_filter=" + name + ":Last.Passes"},
                 variables);
  EXPECT_THAT(outcome.Passed(), ElementsAre("Last.Passes"));
  return outcome;
}

class Deadlines : public EachStartMethod {};

LOCKSTEP_FOR_EACH_START_METHOD(Deadlines);

TEST_P(Deadlines, AreNotAwaitedInADeadlock) {
  EXPECT_THAT(
      RunCases("failing_subject", "Deadlock.AtSync"),
      AllOf(FailsWith({"deadlock"}),
            SaysLike("ranks 0,2  waiting for rank 1  at Sync..  in [^\n]*"
                     "failing_subject.cc:[0-9]+\n  rank  1    had finished")));
}

TEST_P(Deadlines, ShowWhereEachRankWas) {
  EXPECT_THAT(
      RunCases("failing_subject", "Timeout.OneLate"),
      AllOf(
          FailsWith({"timeout"}),
          Says("the deadline of 1s passed with ranks 1-2 in the test body"),
          SaysLike("rank 1: in the test body\n[^:]*#[0-9]+ [^\n]*HangForEver"),
          SaysLike("rank 2: in the test body, at Sync.*lockstep::Sync"),
          Says("rank 0: had finished")));
}

TEST_P(Deadlines, SendSigtermThenSigkill) {
  EXPECT_THAT(RunCases("failing_subject", "Timeout.OutlivesSigterm"),
              AllOf(FailsWith({"timeout"}), Says("[rank 0] got SIGTERM")));
}

TEST(Deadline, NamesThePhase) {
  EXPECT_THAT(RunCase("Timeout.BeforeMain"),
              AllOf(FailsWith({"timeout"}), Says("rank 0 in start-up"),
                    Says("no stack")));
  EXPECT_THAT(RunCase("Fixture.Misbehaves", {{"MISBEHAVE", "SetUp hang"}}),
              AllOf(FailsWith({"timeout"}), Says("rank 1 in start-up")));
  EXPECT_THAT(RunCase("Fixture.Misbehaves", {{"MISBEHAVE", "TearDown hang"}}),
              AllOf(FailsWith({"timeout"}), Says("rank 1 in teardown")));
  EXPECT_THAT(RunCase("Timeout.AtExit"),
              AllOf(FailsWith({"timeout"}), Says("in teardown (exiting)")));
}

TEST(Deadline, EndsAFrozenRank) {
  EXPECT_THAT(
      RunCase("Timeout.Frozen"),
      AllOf(FailsWith({"timeout"}), Says("no stack: it did not answer")));
}

TEST(Deadline, YieldsToABetterCause) {
  EXPECT_THAT(RunCase("Timeout.AfterAFailure"),
              AllOf(FailsWith({"assertion"}), Says("stopped at the deadline"),
                    Says("HangForEver")));
}

TEST(Deadline, CanBeReplacedByAFlag) {
  EXPECT_THAT(RunCase("Timeout.Default", {{"LOCKSTEP_TIMEOUT", "0.5"}}),
              AllOf(FailsWith({"timeout"}), Says("the deadline of 500ms")));
}

TEST(Deadline, ExpiresBeforeBazels) {
  EXPECT_THAT(RunCase("Timeout.Default", {{"TEST_TIMEOUT", "9"}}),
              AllOf(FailsWith({"timeout"}), Says("Bazel's timeout")));
}

TEST_P(Deadlines, NoDaemonOrLockedDirectoryOutlivesItsTest) {
  EXPECT_THAT(RunCases("failing_subject", "Leftovers.Daemon"),
              AllOf(FailsWith({"leak"}), Says(" left 2 processes running")));
}

TEST_P(Deadlines, SharedMemoryThatRanksCreatedIsRemoved) {
  const internal::PrivateDir unique = NewDir();
  const std::string name = "/" + unique.path().filename().native();
  const std::string path = "/dev/shm" + name;
  const auto run = [&] {
    return RunCases("failing_subject", "Leftovers.SharedMemory", {},
                    {{"SEGMENT", name}});
  };
  EXPECT_THAT(run(), FailsWith({"crash"}));
  EXPECT_FALSE(std::filesystem::remove(path));

  Subject subject("failing_subject",
                  {"--gtest_filter=*.SharedMemoryInUse",
                   "--lockstep_live_output", "--lockstep_start=" + GetParam()},
                  {{"SEGMENT", name}});
  subject.AwaitOutput("in use");
  EXPECT_TRUE(std::filesystem::exists(path));
  kill(subject.pid(), SIGKILL);
  subject.Finish(/*orphans=*/1);
  EXPECT_FALSE(std::filesystem::remove(path));
}

TEST_P(Deadlines, APlainTestHasNoChildOfOursToWaitFor) {
  EXPECT_THAT(RunCases("failing_subject", "Plain.*:Last.Passes").Passed(),
              ElementsAre("Plain.WaitsForAllItsChildren", "Last.Passes"));
}

}  // namespace
}  // namespace lockstep::e2e
