// Tests pausing one rank for a debugger, and running it under a command.

#include <sys/ptrace.h>
#include <sys/wait.h>

#include <csignal>
#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::Not;

class Debugging : public EachStartMethod {};

LOCKSTEP_FOR_EACH_START_METHOD(Debugging);

pid_t AwaitPausedRank(Subject& subject) {
  const std::string& output = subject.AwaitOutput("to go on without one");
  return std::stoi(output.substr(output.find("gdb -p ") + 7));
}

TEST_P(Debugging, PausesOneRankAndSuspendsDeadlines) {
  Subject subject("timing_subject",
                  {"--gtest_filter=Correct.InAHurry", "--lockstep_debug=1",
                   "--lockstep_start=" + GetParam()},
                  {{"TEST_TIMEOUT", "1"}, {"LOCKSTEP_TIMEOUT", "1ns"}});
  kill(AwaitPausedRank(subject), SIGCONT);
  EXPECT_THAT(subject.Finish(),
              AllOf(Passes(), Says("Rank 1 is paused"), Not(Says("Rank 0"))));
}

TEST_P(Debugging, LeavesAFailedTestToAnAttachedDebugger) {
  Subject subject("failing_subject",
                  {"--gtest_filter=Deadlock.AtSync", "--lockstep_debug=0",
                   "--lockstep_start=" + GetParam()});
  const pid_t rank = AwaitPausedRank(subject);
  ASSERT_EQ(ptrace(PTRACE_SEIZE, rank, nullptr, nullptr), 0);
  EXPECT_THAT(subject.AwaitOutput("when the debugger is done with rank 0"),
              Not(testing::HasSubstr("[lockstep]")));
  ptrace(PTRACE_INTERRUPT, rank, nullptr, nullptr);
  waitpid(rank, nullptr, 0);
  ptrace(PTRACE_DETACH, rank, nullptr, nullptr);
  EXPECT_THAT(subject.Finish(), FailsWith({"deadlock"}));
}

TEST(RunUnder, LetsAHoldWaitForTheSlowRank) {
  EXPECT_THAT(RunProgram("timing_subject",
                         {"--gtest_filter=Race.AgainstASlowRank",
                          "--lockstep_seed=1:r0.start", "--lockstep_debug=1",
                          "--lockstep_run_under=/usr/bin/env"}),
              FailsWith({"assertion"}));
}

Outcome RunUnder(const std::string& command, const std::string& test,
                 const std::string& rank = "") {
  return RunProgram(
      "timing_subject",
      {"--gtest_filter=" + test, "--lockstep_run_under=" + command},
      {{"LOCKSTEP_DEBUG", rank}, {"PATH", "/usr/bin:/bin"}});
}

TEST(RunUnder, WrapsOneRankAlsoInAProcessOfItsOwn) {
  EXPECT_THAT(RunUnder("env UNDER='a tool' timeout 100", "Correct.Meets", "1"),
              AllOf(Passes(), Says("rank 0 ran under \"\""),
                    Says("rank 1 ran under \"a tool\"")));
  EXPECT_THAT(RunUnder("env UNDER=x", "Correct.Meets"),
              Says("rank 0 ran under \"x\""));
}

TEST(RunUnder, IsNoPassUnlessBothRankAndCommandSucceed) {
  EXPECT_THAT(RunUnder("true", "Correct.Meets"), FailsWith({"early-exit"}));
  EXPECT_THAT(RunUnder("no-such-debugger", "Correct.Meets"),
              AllOf(FailsWith({"early-exit"}), Says("not found")));
  EXPECT_THAT(RunUnder(R"(sh -c '"$@"; exit 9' sh)", "Correct.Meets"),
              AllOf(FailsWith({"early-exit"}), Says("status 9"),
                    Says("rank 0 ran under a command"),
                    Says("--lockstep_debug=0 '--lockstep_run_under=sh -c")));
  EXPECT_THAT(RunUnder("env", "Wrong.Always"), FailsWith({"assertion"}));
  EXPECT_THAT(RunUnder("env", "Correct.Meets", "2"),
              AllOf(FailsWith({"error"}), Says("ranks are 0 to 1")));
}

}  // namespace
}  // namespace lockstep::e2e
