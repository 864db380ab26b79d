// Tests that starting a case's ranks early changes no verdict.

#include <string>

#include "lockstep/e2e/subject.h"
#include "nlohmann/json.hpp"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;

class Prestart : public testing::Test {
 protected:
  static Outcome RunCases(const std::string& filter, Arguments arguments = {}) {
    const internal::PrivateDir marks = NewDir();
    arguments.push_back("--gtest_filter=" + filter);
    return RunProgram("prestart_subject", arguments, {{"MARKS", marks.path()}});
  }
};

TEST_F(Prestart, StartsTheNextRanksButNoneOfTheirCode) {
  const internal::PrivateDir outputs = NewDir();
  const Outcome outcome = RunCases(
      "Early.*:Later.*", {"--lockstep_timeline",
                          "--lockstep_output_dir=" + outputs.path().native()});
  EXPECT_THAT(outcome, Passes());
  EXPECT_THAT(outcome.Passed(), ElementsAre("Early.Before", "Later.Case"));

  // The timeline is no longer than the case itself, whose time is rounded down.
  const std::string line = "OK ] Later.Case (";
  const int milliseconds =
      std::stoi(outcome.output.substr(outcome.output.find(line) + line.size()));
  const nlohmann::json events = nlohmann::json::parse(
      ReadFile(outputs.path() / "Later.Case/timeline.json"))["traceEvents"];
  ASSERT_FALSE(events.empty());
  for (const nlohmann::json& event : events)
    EXPECT_LE(event["ts"].get<double>(), 1000.0 * (milliseconds + 1)) << event;
}

TEST_F(Prestart, ReplacesRanksThatDiedWhileTheyWaited) {
  EXPECT_THAT(RunCases("Killed.*"),
              AllOf(Passes(), Says("started again"), Says("SIGKILL")));
}

TEST_F(Prestart, ReplacesRanksWhoseDirectoryIsGone) {
  EXPECT_THAT(RunCases("Removes.*").Passed(), testing::SizeIs(2));
}

TEST_F(Prestart, DoesNotHideACrashOfWaitingRanks) {
  const Outcome outcome = RunCases("Crashes.*");
  EXPECT_THAT(outcome, FailsWith({"crash"}));
  EXPECT_THAT(outcome.Failed(), ElementsAre("Crashes.Once"));
}

TEST_F(Prestart, IsOffIfAskedAndUnderTightLimits) {
  const std::string filter = "NotEarly.Before:NotEarly.IfAsked";
  EXPECT_THAT(RunCases(filter, {"--lockstep_prestart=off"}), Passes());
  const internal::PrivateDir dir = NewDir();
  WriteScript(dir.path() / "script", "ulimit -n 100; exec \"$@\"");
  EXPECT_THAT(
      RunProgram(dir.path() / "script",
                 {"framework/e2e/prestart_subject", "--gtest_filter=" + filter},
                 {{"MARKS", dir.path()}, {"PATH", "/usr/bin:/bin"}}),
      Passes());
}

TEST_F(Prestart, BlamesACaseOnlyIfItCannotStartByItself) {
  const Outcome outcome = RunCases("Fails.*");
  EXPECT_THAT(outcome,
              AllOf(FailsWith({"exception"}), Says("no port is free")));
  EXPECT_THAT(outcome.Failed(), ElementsAre("Fails.Always"));
}

TEST_F(Prestart, CountsAnExitAndALeakInTheirOwnCases) {
  const Outcome outcome = RunCases("Exit.*");
  EXPECT_THAT(outcome, FailsWith({"early-exit", "leak"}));
  EXPECT_THAT(outcome.Passed(), ElementsAre("Exit.OfTheThird"));
}

TEST_F(Prestart, LeavesSomeCasesUntilTheirTurn) {
  for (const std::string test : {"*Plain", "Spawned", "Large"}) {
    const Outcome outcome = RunCases("NotEarly.Before:NotEarly." + test);
    EXPECT_THAT(outcome, Passes());
    EXPECT_THAT(outcome.Skipped(), testing::IsEmpty());
  }
}

}  // namespace
}  // namespace lockstep::e2e
