// Tests that Lockstep survives signals, hostile ranks and exhausted resources.

#include <array>
#include <csignal>
#include <filesystem>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "lockstep/e2e/subject.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Not;
namespace fs = std::filesystem;

constexpr char kSubject[] = "hostile_subject";
// A run of several cases has two fork servers, each with its keeper.
constexpr int kKeepers = 2;

// Each of these tests also fails if anything is left behind. See
// Subject::Finish().
class Survival : public EachStartMethod {
 protected:
  // Runs the case `name`, and checks that the test after it passes.
  Outcome RunCase(const std::string& name) {
    Outcome outcome = RunCases(kSubject, name + ":Last.Passes", {}, Outputs());
    EXPECT_THAT(outcome.Passed(), testing::Contains("Last.Passes"));
    return outcome;
  }

  // Returns when the second of three tests hangs.
  std::unique_ptr<Subject> StartHanging(const std::string& name) {
    auto subject = std::make_unique<Subject>(
        kSubject,
        Arguments{"--gtest_filter=First.*:Last.*:Hangs." + name,
                  "--lockstep_live_output", "--lockstep_start=" + GetParam()},
        Outputs());
    subject->AwaitOutput(" hangs\n");
    return subject;
  }

  static pid_t ServerOf(Subject& subject) {
    const std::string& output = subject.AwaitOutput("server ");
    return std::stoi(output.substr(output.find("server ") + 7));
  }

  // `commands` are bash's, and "$@" runs the cases.
  Outcome RunInShell(const std::string& commands, const std::string& filter) {
    WriteScript(dir() / "script", commands);
    Variables variables = Outputs();
    variables["PATH"] = "/usr/bin:/bin";
    return RunProgram(
        dir() / "script",
        {absl::StrCat("framework/e2e/", kSubject), "--gtest_filter=" + filter,
         "--lockstep_start=" + GetParam()},
        variables);
  }

  const fs::path& dir() const { return dir_.path(); }
  fs::path xml() const { return dir() / "report.xml"; }

 private:
  Variables Outputs() const {
    return {{"XML_OUTPUT_FILE", xml()}, {"TEST_UNDECLARED_OUTPUTS_DIR", dir()}};
  }

  const internal::PrivateDir dir_ = NewDir();
};

LOCKSTEP_FOR_EACH_START_METHOD(Survival);

TEST_P(Survival, AnInterruptedRunReportsItsResultsSoFar) {
  for (const int signal : {SIGTERM, SIGINT}) {
    for (const bool plain : {false, true}) {
      fs::remove(xml());
      const auto subject = StartHanging(plain ? "InAPlainTest" : "WithADaemon");
      kill(subject->pid(), signal);
      const Outcome outcome = subject->Finish(/*orphans=*/kKeepers);
      EXPECT_EQ(outcome.status.signal, signal);
      EXPECT_THAT(outcome.Kinds(), ElementsAre("error"));
      EXPECT_THAT(outcome, AllOf(Says("interrupted by SIG"),
                                 Says("[  PASSED  ] 1 test.")));
      EXPECT_EQ(outcome.Count("::TestBody") > 0, !plain);
      EXPECT_EQ(XPath(xml(),
                      "concat(//testcase[failure]/@classname, ' ', "
                      "//testcase[@status='notrun']/@classname)"),
                "Hangs Last");
      // A plain test may have run for less than a millisecond.
      if (plain) continue;
      EXPECT_EQ(XPath(xml(), "string(//testcase[failure]/@time > 0)"), "true");
    }
  }
}

TEST_P(Survival, AnyStandardStreamsMayBeClosed) {
  for (const std::string closed :
       {"<&- >&-", "<&- 2>&-", ">&- 2>&-", "<&- >&- 2>&-", "<&-", ">&-"}) {
    fs::remove(xml());
    EXPECT_THAT(RunInShell("exec \"$@\" " + closed, "First.*:Last.*"),
                Exited(0))
        << closed;
    EXPECT_EQ(XPath(xml(), "count(//testcase[@result='completed'])"), "2")
        << closed;
  }
}

TEST_P(Survival, NothingOutlivesASupervisorThatIsKilledAtAnyMoment) {
  std::mt19937 random(1);
  for (int round = 0; round < 30; ++round) {
    const int signal = std::array{SIGKILL, SIGTERM, SIGINT}[round % 3];
    Subject subject(kSubject,
                    {"--gtest_filter=First.*:Leaks.NotIfItWaits",
                     "--gtest_repeat=-1", "--lockstep_start=" + GetParam()});
    subject.AwaitOutput("[ RUN ");
    absl::SleepFor(absl::Microseconds(random() % 30000));
    kill(subject.pid(), signal);
    EXPECT_EQ(subject.Finish(/*orphans=*/kKeepers).status.signal, signal);
  }
}

TEST_P(Survival, NoDaemonOutlivesTheForkServerOrItsKeeper) {
  for (const bool keeper : {false, true}) {
    const auto subject = StartHanging("WithADaemon");
    const pid_t server = ServerOf(*subject);
    for (const pid_t child : internal::ChildrenOf(subject->pid())) {
      if (internal::ChildrenOf(child) == std::vector{server})
        kill(keeper ? child : server, SIGKILL);
    }
    const Outcome outcome = subject->Finish(/*orphans=*/keeper ? 1 : 0);
    EXPECT_THAT(outcome,
                AllOf(FailsWith({"error"}), Says("the fork server died")));
    EXPECT_THAT(outcome.Passed(), ElementsAre("First.Passes", "Last.Passes"));
  }
}

TEST_P(Survival, TheNextRunSweepsWhatAKilledOneLeft) {
  const Variables variables = {{"TMPDIR", dir()}};
  Subject subject("failing_subject",
                  {"--gtest_filter=Timeout.Default", "--lockstep_live_output"},
                  variables);
  subject.AwaitOutput("hanging 1");
  const pid_t keeper = internal::ChildrenOf(subject.pid()).at(0);
  const pid_t server = internal::ChildrenOf(keeper).at(0);
  const size_t ranks = internal::ChildrenOf(server).size();
  for (const int signal : {SIGSTOP, SIGKILL}) {
    for (const pid_t pid : {server, keeper, subject.pid()}) kill(pid, signal);
  }
  subject.Finish(/*orphans=*/2 + static_cast<int>(ranks));
  ASSERT_FALSE(fs::is_empty(dir()));
  EXPECT_EQ(fs::directory_iterator(dir())->status().permissions(),
            fs::perms::owner_all);
  EXPECT_THAT(RunCases(kSubject, "Last.*", {}, variables), Passes());
  EXPECT_TRUE(fs::is_empty(dir()));
}

TEST_P(Survival, AProcessThatARankLeavesIsALeak) {
  EXPECT_THAT(
      RunCase("Leaks.AChild"),
      AllOf(FailsWith({"leak"}), Says("rank 1 left a process running")));
  EXPECT_THAT(
      RunCase("Leaks.AProgramInItsOwnSession"),
      AllOf(FailsWith({"leak"}), Says("rank 1 left"), Says(": sleep 1000")));
  EXPECT_THAT(RunCase("Leaks.Not*"), Passes());
}

TEST_P(Survival, ClosingDescriptorsIsNoPass) {
  EXPECT_THAT(RunCase("Closes.InPlaceOfDying"), FailsWith({"early-exit"}));
  EXPECT_THAT(RunCase("Closes.AllDescriptors"), FailsWith({"early-exit"}));
  EXPECT_THAT(
      RunCase("Closes.AndReopensAndFails"),
      AllOf(FailsWith({"early-exit"}), Says("close a file descriptor")));
  EXPECT_THAT(
      RunCase("Closes.AndHangs"),
      AllOf(FailsWith({"error"}), Says("rank 1 closed a file descriptor")));
}

TEST_P(Survival, ScribblingIsNoPass) {
  EXPECT_THAT(RunCase("Scribbles.*CallTable"),
              AllOf(FailsWith({"error", "error"}),
                    Says("overwritten the checker's records")));
  EXPECT_THAT(RunCase("Scribbles.OverTheJournal"),
              AllOf(FailsWith({"assertion"}), Says("timeline: ")));
}

TEST_P(Survival, FloodsAreCutAndTheReportStaysValid) {
  const Outcome outcome = RunCase("Floods.Its*");
  EXPECT_THAT(outcome, FailsWith({"assertion", "assertion", "assertion"}));
  for (const char* words : {"of 100000000 bytes", "the log is cut at 64 MiB",
                            "later failures were only counted", "bytes cut",
                            "at most 1000 properties"}) {
    EXPECT_GT(outcome.Count(words), 0) << words;
  }
  EXPECT_LT(outcome.output.size(), 5'000'000);
  EXPECT_EQ(XPath(xml(), "count(//testcase[failure])"), "3");
}

// Matches a run that passes, or fails with a cause that names what ran out.
testing::Matcher<const Outcome&> PassesOrSays(const std::string& regex) {
  return testing::AnyOf(
      Passes(),
      AllOf(testing::Field(&Outcome::status, internal::ExitStatus::Exited(1)),
            Says("[lockstep] "), SaysLike(regex)));
}

TEST_P(Survival, AnyLimitOnFilesGivesAPassOrAClearError) {
  int passes = 0;
  for (int limit = 5; limit < 30; ++limit) {
    const Outcome outcome =
        RunInShell(absl::StrCat("ulimit -n ", limit, "; exec \"$@\""),
                   "First.*:Leaks.NotIfItWaits");
    EXPECT_THAT(outcome, PassesOrSays("Too many open files|no file descriptor"))
        << limit;
    passes += outcome.status.ok() ? 1 : 0;
  }
  EXPECT_THAT(passes, AllOf(testing::Gt(0), testing::Lt(25)));
}

TEST_P(Survival, AnyLimitOnProcessesGivesAClearError) {
  // The run needs five processes: the keeper, the server and three ranks.
  for (int limit = 0; limit < 5; ++limit) {
    EXPECT_THAT(
        RunCases(kSubject, "First.*", {}, {{"FORKS", absl::StrCat(limit)}}),
        AllOf(Not(Passes()), PassesOrSays("Resource temporarily unavailable")))
        << limit;
  }
}

TEST_P(Survival, ALimitOnTheSizeOfFilesGivesAVerdict) {
  EXPECT_THAT(RunInShell("ulimit -f 1; exec \"$@\" --gtest_output=", "First.*"),
              AllOf(FailsWith({"error"}), Says("File too large")));
  EXPECT_THAT(RunInShell("ulimit -f 1000; exec \"$@\"", "Floods.ItsOutput"),
              AllOf(FailsWith({"assertion"}), Says("File too large")));
}

class SurvivalOnItsOwnDisk : public Survival {
 protected:
  void SetUp() override {
    if (!RunInShell("unshare -rm mount -t tmpfs none /tmp", "").status.ok())
      GTEST_SKIP() << "this process cannot mount";
  }

  Outcome RunWithTmp(const std::string& mount_options,
                     const std::string& filter,
                     const std::string& output_dir = "/tmp") {
    return RunInShell(
        absl::StrCat("exec unshare -rm bash -c 'mount -t tmpfs -o ",
                     mount_options,
                     " none /tmp; exec env -i LOCKSTEP_OUTPUT_DIR=", output_dir,
                     R"( "$@"' bash "$@")"),
        filter);
  }
};

LOCKSTEP_FOR_EACH_START_METHOD(SurvivalOnItsOwnDisk);

TEST_P(SurvivalOnItsOwnDisk, AFullOneFailsOnlyTheTestThatNeedsIt) {
  const Outcome outcome = RunWithTmp("size=1m", "Floods.TheDisk:Last.*");
  EXPECT_THAT(outcome,
              AllOf(FailsWith({"assertion"}), Says("the disk is full")));
  EXPECT_THAT(outcome.Passed(), ElementsAre("Last.Passes"));
  EXPECT_THAT(RunWithTmp("nr_inodes=3", "First.*"),
              AllOf(FailsWith({"error"}), Says("No space left on device")));
}

TEST_P(SurvivalOnItsOwnDisk, AnUnwritableOneIsAClearError) {
  EXPECT_THAT(
      RunWithTmp("ro", "First.*", /*output_dir=*/""),
      AllOf(FailsWith({"error"}), Says("Set TMPDIR to a writable directory")));
}

}  // namespace
}  // namespace lockstep::e2e
