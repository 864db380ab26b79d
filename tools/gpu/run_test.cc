// Tests run.py on real test programs. A script stands in for CMake, and a
// backend on the CPU for real NCCL.

#include <csignal>
#include <filesystem>
#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

class GpuRun : public testing::Test {
 protected:
  void SetUp() override {
    if (!fs::exists("/usr/bin/python3"))
      GTEST_SKIP() << "needs /usr/bin/python3";
    WriteScript(At("bin/cmake"), R"(
      mkdir -p "$DIR/build/suites"
      ls "$DIR/programs" >"$DIR/build/suites.txt"
      [[ $1 == --build ]] || exit 0
      eval "${BUILD:-}"
      for target in "$@"; do
        [[ $target != suites_* ]] || cp "$DIR/programs/${target#suites_}" "$DIR/build/suites"
      done)");
    WriteScript(At("bin/nvidia-smi"), "echo A stand-in, 1.0");
    WriteScript(At("programs/other_test"), R"(
      cd "$RUNFILES"
      [[ $STATUS && $* != *--lockstep_list* ]] || exec framework/e2e/runner_subject "$@"
      framework/e2e/runner_subject "$@"
      exit "$STATUS")");
    // It claims one GPU, and runs on $HARDWARE what is meant for that.
    WriteScript(At("programs/nccl_rules_test"), R"(
      program=$RUNFILES/suites/nccl_rules/nccl_rules_test
      if [[ $* == *--lockstep_list* ]]; then
        $program "$@" | sed -E 's/"needs a LibTorch[^"]*"/null/
          s/(GPUs", "unmet": )[^}]*/\1"needs 2 GPUs, found 1"/'
      elif [[ $* == *nccl_one_gpu* ]]; then
        [[ $* != *check=off* ]] || export LOCKSTEP_TIMEOUT=${HANG:-}
        exec $program "${@/nccl_one_gpu/$HARDWARE}"
      else
        exec $program "$@"
      fi)");
  }

  fs::path At(const std::string& path) const { return dir_.path() / path; }

  Subject Start(Arguments arguments, Variables variables) const {
    arguments.insert(arguments.begin(), {"--build-dir", At("build"), "--report",
                                         At("report.txt")});
    variables.insert({{"PATH", At("bin").native() + ":/usr/bin:/bin"},
                      {"DIR", dir_.path()},
                      {"RUNFILES", fs::current_path()},
                      {"GPUS", "a"}});
    return {"tools/gpu/run.py", arguments, variables};
  }

  Outcome Run(const Arguments& arguments,
              const Variables& variables = {}) const {
    return Start(arguments, variables).Finish();
  }

  std::string Report() const { return ReadFile(At("report.txt")); }

 private:
  const internal::PrivateDir dir_ = NewDir();
};

TEST_F(GpuRun, RunsTheGpuCasesAndSaysWhyOthersSkip) {
  EXPECT_THAT(Run({"--suites", " Other", "--filter=Leases.*:Needs.Nothing"},
                  {{"LOCKSTEP_SELECT", "standalone"}}),
              Exited(0));
  EXPECT_THAT(Report(),
              AllOf(StartsWith("PASSED. Cases: 4 passed, 1 skipped.\n"),
                    HasSubstr("passed: other_test Leases.Shared\n"),
                    HasSubstr("1: needs 2 GPUs, found 1"),
                    Not(HasSubstr("Needs.Nothing"))));
}

TEST_F(GpuRun, FailsIfNoCaseRan) {
  EXPECT_THAT(Run({"--suites=other", "--filter=Leases.*"}, {{"GPUS", ""}}),
              Exited(1));
  EXPECT_THAT(Report(), StartsWith("FAILED. No case ran on a GPU."));
}

TEST_F(GpuRun, FailsAProgramThatFailsAfterItsReport) {
  EXPECT_THAT(Run({"--suites=other", "--filter=Leases.One"}, {{"STATUS", "3"}}),
              Exited(1));
  EXPECT_THAT(Report(), AllOf(HasSubstr("FAILED: other_test Leases.One\n"),
                              HasSubstr("exited with 3")));
}

TEST_F(GpuRun, RunsNoProgramOfAnEarlierBuild) {
  const Arguments one = {"--suites=other", "--filter=Leases.One"};
  ASSERT_THAT(Run(one), Exited(0));
  EXPECT_THAT(
      Run(one, {{"BUILD", "echo [1/9] Building; echo no such header; exit 1"}}),
      Exited(1));
  EXPECT_THAT(Report(),
              AllOf(StartsWith("FAILED. The build failed. No case ran"),
                    HasSubstr("The build failed.\n    no such header")));
}

TEST_F(GpuRun, StopsABuildThatOutlastsTheBudget) {
  EXPECT_THAT(Run({"--budget", " 1 Sec"}, {{"BUILD", "exec sleep 1000"}}),
              AllOf(Exited(1), Says("The build was stopped unfinished")));
}

TEST_F(GpuRun, StopsItsCasesAndReportsWhenItIsInterrupted) {
  // The second case goes on for as long as $HOLD exists.
  Subject run = Start(
      {"--suites=other", "--filter=Needs.AGpuPlainly:Leases.One", "--jobs=1"},
      {{"HOLD", At("bin")}});
  run.AwaitOutput("passed: ");
  kill(run.pid(), SIGTERM);
  EXPECT_THAT(run.Finish(), Exited(1));
  EXPECT_THAT(Report(),
              ContainsRegex("^FAILED. The run was interrupted. Cases: 1 "
                            "passed, 1 (stopped|not reached)"));
}

TEST_F(GpuRun, ShowsTheCaseThatTheEndOfTheRunHasStopped) {
  WriteScript(At("programs/stuck_test"), R"(
    [[ $* != *--lockstep_list* ]] || exec "$DIR/programs/other_test" "$@"
    echo last words
    kill $PPID
    exec sleep 1000)");
  EXPECT_THAT(
      Run({"--suites=stuck", "--filter=Leases.One:Leases.All", "--jobs=1"}),
      Exited(1));
  EXPECT_THAT(Report(), AllOf(HasSubstr("Cases: 1 stopped, 1 not reached."),
                              HasSubstr("stopped: stuck_test Leases.One\n"),
                              HasSubstr("last words")));
}

TEST_F(GpuRun, NamesBadInput) {
  EXPECT_THAT(Run({"--budget=8"}), AllOf(Exited(2), Says("such as 8m or 90s")));
  EXPECT_THAT(Run({"--jobs=0"}), AllOf(Exited(2), Says("from 1 up")));
  EXPECT_THAT(Run({"--report=/no/such/file"}),
              AllOf(Exited(2), Says("cannot write the report")));
  EXPECT_THAT(Run({"--suites=other,zo"}),
              AllOf(Exited(1), Says("There is no suite zo_test")));
}

TEST_F(GpuRun, ConfirmsTheRulesThatTheHardwareKeeps) {
  EXPECT_THAT(Run({"--suites=nccl-rules",
                   "--filter=TagsAreIgnored.*:BothSendFirst.Faulty:"
                   "ASendNeedsNoWait.Faulty:ARingReceivesFirst.InALazyGroup"},
                  {{"HARDWARE", "nccl_on_cpu"}}),
              Exited(0));
  EXPECT_THAT(
      Report(),
      AllOf(StartsWith("PASSED. Cases: 12 as predicted, 2 unconfirmed, 4 "
                       "skipped.\n"),
            HasSubstr("unconfirmed: nccl_rules_test BothSendFirst.Faulty "
                      "(nccl_one_gpu, lazy, checker off)"),
            HasSubstr("on real NCCL:   assertion"),
            HasSubstr("== Confirmed rules\nTagsAreIgnored (lazy)\n"
                      "TagsAreIgnored (eager)\n\n")));
  EXPECT_THAT(Run({"--suites=nccl_rules", "--filter=BothReceiveFirst.Faulty"},
                  {{"HARDWARE", "nccl_on_cpu"}, {"HANG", "1s"}}),
              AllOf(Exited(0), Says("Cases: 4 as predicted.")));
  // Without its twin, a timeout may only mean that the machine is slow.
  EXPECT_THAT(Report(), AllOf(HasSubstr("on real NCCL:   timeout"),
                              Not(HasSubstr("Confirmed"))));
}

TEST_F(GpuRun, FailsOnHardwareThatBreaksTheRules) {
  EXPECT_THAT(Run({"--suites=nccl_rules", "--filter=FirstReceives*"},
                  {{"HARDWARE", "gloo"}}),
              Exited(1));
  EXPECT_THAT(
      Report(),
      AllOf(
          StartsWith("FAILED. Cases: 4 as predicted, 4 NOT AS PREDICTED."),
          HasSubstr("  on nccl_on_cpu: deadlock: ranks 0-1 will hang on NCCL\n"
                    "  on real NCCL:   passed\n"
                    "  rerun: NCCL_RULES_MODE=eager ")));
}

}  // namespace
}  // namespace lockstep::e2e
