// Tests the verdicts when peers are blocked in real Gloo collectives.

#include <csignal>
#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Not;

class Gloo : public EachStartMethod {
 protected:
  static Outcome RunCase(const std::string& name) {
    Outcome outcome = RunCases("gloo_subject", "*." + name + ":Last.Passes");
    EXPECT_THAT(outcome.Passed(), ElementsAre("Last.Passes"));
    return outcome;
  }
};

LOCKSTEP_FOR_EACH_START_METHOD(Gloo);

TEST(AFaultAtEachCall, IsReplayedByItsSeed) {
  const auto with_seed = [](const std::string& seed) {
    return RunProgram("gloo_subject",
                      {"--gtest_filter=Recovery.*", "--lockstep_seed=" + seed});
  };
  EXPECT_THAT(with_seed("7"), AllOf(FailsWith({"exception"}),
                                    Says("--lockstep_seed=7:r0.fault2")));
  EXPECT_THAT(with_seed("7:r0.fault2"),
              AllOf(FailsWith({"exception"}),
                    Says("replayed: fail a call of rank 0 before call 2")));
  EXPECT_THAT(with_seed("7: R1.Fault1"), Passes());
  EXPECT_THAT(with_seed("7:r0.start"), FailsWith({"exception"}));
  EXPECT_THAT(with_seed("7:r0.fault3"),
              AllOf(FailsWith({"error"}), Says("never comes to that")));
}

TEST(AStall, IsShownLongBeforeTheDeadline) {
  Subject subject("gloo_subject", {"--gtest_filter=Gloo.Stalls"});
  subject.AwaitOutput("outside its process");
  kill(subject.pid(), SIGTERM);
  EXPECT_THAT(
      subject.Finish(),
      AllOf(Says("Note: a rank has waited for 5s"),
            SaysLike(
                "rank 0  waiting for rank 1  at allreduce.*gloo_subject.cc:"),
            SaysLike("rank 1  blocked"),
            SaysLike("rank 1: thread [0-9]+ \"loader\" waits"),
            Not(Says("[lockstep] timeout"))));
}

TEST_P(Gloo, ConnectsWithoutResolvingAName) {
  EXPECT_THAT(
      RunCases("gloo_subject", "Last.Passes", {"--lockstep_live_output"},
               {{"GLOO_SOCKET_IFNAME", "eth9"}}),
      AllOf(Passes(), Not(Says("asked to resolve"))));
}

TEST_P(Gloo, IsReplacedByTheBackendOfTheFlag) {
  EXPECT_THAT(RunCases("gloo_subject", "AnyBackend.*/gloo"), Passes());
  const Outcome outcome = RunCases("gloo_subject", "AnyBackend.*",
                                   {"--lockstep_backend= NCCL-on-CPU"});
  EXPECT_THAT(outcome, AllOf(FailsWith({"deadlock"}), Says("will hang on NCCL"),
                             Says("--lockstep_backend=nccl_on_cpu"),
                             Says("a group ran on nccl_on_cpu."),
                             Says("did not change the 1 case with NoGroup()")));
  EXPECT_THAT(outcome.Failed(), ElementsAre("AnyBackend.BothReceiveFirst"));
  EXPECT_THAT(outcome.Passed(), ElementsAre("AnyBackend.KeepsItsSizes/1ranks",
                                            "AnyBackend.KeepsItsSizes/2ranks",
                                            "AnyBackend.HasNoGroup"));
  EXPECT_THAT(outcome.Skipped(),
              ElementsAre("AnyBackend.KeepsItsRequirements"));
}

TEST_P(Gloo, BlockedPeersOfAFailedRankAreStopped) {
  EXPECT_THAT(RunCase("FailsWhilePeersWait"),
              AllOf(FailsWith({"assertion"}), Says("rank 1 failed"),
                    Not(Says("deadline"))));
  EXPECT_THAT(RunCase("PairsWithOneOfTheBody"),
              AllOf(FailsWith({"assertion"}), Not(Says("deadline"))));
}

TEST_P(Gloo, LibTorchsErrorHasOneStackThatEndsInTheTest) {
  EXPECT_THAT(RunCase("ThrowsWhilePeersWait"),
              AllOf(FailsWith({"exception"}), Says("rank 1 threw c10::Error"),
                    Says("must match the size"), Not(Says("frame #")),
                    SaysLike("TestBody  framework/e2e/gloo_subject.cc")));
}

TEST_P(Gloo, AClosedConnectionIsAConsequence) {
  EXPECT_THAT(RunCase("KilledWhilePeersWait"),
              AllOf(FailsWith({"crash"}), Says("rank 1 died of SIGKILL"),
                    Says("as a consequence")));
  EXPECT_THAT(RunCase("ExitsWhilePeersWait"), FailsWith({"early-exit"}));
  EXPECT_THAT(RunCase("SkipsWhilePeersWait"),
              AllOf(FailsWith({"skip-mismatch"}),
                    Says("rank 0: lost a connection in the test body")));
}

TEST_P(Gloo, ACrashAfterTheLastBarrierFails) {
  EXPECT_THAT(RunCase("CrashesAfterTheLastBarrier"),
              AllOf(FailsWith({"crash"}), Says("rank 1 died of SIGSEGV"),
                    Says("last calls:\n    ranks 0-1  barrier")));
}

TEST_P(Gloo, ATimeoutShowsTheCallThatWaits) {
  EXPECT_THAT(
      RunCase("Hangs"),
      AllOf(FailsWith({"timeout"}),
            Says("rank 0  waiting for rank 1  at allreduce float32[4] SUM"),
            SaysLike("last calls:\n    ranks 0-1  allreduce +float32.4. SUM "
                     ".call 1 in"),
            SaysLike("c10d::Work::wait.*SumGradients  framework/e2e/"
                     "gloo_subject.cc:[0-9]+")));
}

TEST_P(Gloo, AMismatchIsOneCauseWithItsCallers) {
  EXPECT_THAT(
      RunCase("Mismatch"),
      AllOf(
          FailsWith({"collective-mismatch"}),
          SaysLike(
              "ranks 0,2-3  allreduce  float32.4. SUM  in [^\n]*SumGradients +"
              "framework/e2e/gloo_subject.cc:[0-9]+ from [^\n]*\n  rank  1     "
              " barrier"),
          Says("last agreed: call 1, allreduce float32[4] SUM"),
          Says("rerun: "), Not(Says("deadline"))));
}

TEST_P(Gloo, TheCheckerCanBeTurnedOff) {
  const auto run = [](const std::string& name, const Arguments& more) {
    return RunCases("gloo_subject", "Checker." + name, more,
                    {{"LOCKSTEP_CHECK", "OFF"}});
  };
  EXPECT_THAT(run("ShapesThatGlooTakes", {}), Passes());
  EXPECT_THAT(run("Deadlock", {"--lockstep_timeout=1s"}),
              AllOf(FailsWith({"timeout"}), Says("--lockstep_check=off")));
  EXPECT_THAT(run("Deadlock", {"--lockstep_check=on"}),
              FailsWith({"deadlock"}));
  EXPECT_THAT(run("IsToFindOne", {}).Skipped(),
              ElementsAre("Checker.IsToFindOne"));
}

TEST_P(Gloo, TheXmlCountsCheckedCallsAndKeepsLabelsAsText) {
  const internal::PrivateDir dir = NewDir();
  const std::filesystem::path xml = dir.path() / "test.xml";
  RunCases("gloo_subject", "Last.Passes:*.IsBypassed:*.ShapesThatGlooTakes",
           {"--gtest_output=xml:" + xml.native()});
  const auto count = [&](const std::string& test) {
    return XPath(xml,
                 "string(//testcase[@name='" + test +
                     "']//property[@name='lockstep_checked_calls']/@value)");
  };
  EXPECT_EQ(count("Passes"), "2");
  EXPECT_EQ(count("IsBypassed"), "0");
  EXPECT_THAT(XPath(xml, "string(//failure)"),
              testing::HasSubstr("\"<&\\xff\\n]]>\""));
}

TEST_P(Gloo, RanksMustAgreeOnASubgroup) {
  EXPECT_THAT(RunCase("DisagreesOnASubgroup"),
              AllOf(FailsWith({"exception"}),
                    Says("ranks 0-1 called NewGroup({0, 1}) and rank 2 called "
                         "NewGroup({0, 2})")));
}

TEST_P(Gloo, DriftIsOneCauseWithItsElementAndEachStep) {
  EXPECT_THAT(
      RunCase("Drifts"),
      AllOf(FailsWith({"replica-drift"}),
            SaysLike("gloo_subject.cc:[0-9]+: Failure"),
            Says("[lockstep] replica-drift: weight differs between ranks 0,2 "
                 "and rank 1\n"),
            Says("The largest difference is at [2]"), Says("rank 1: 2.5"),
            Says("step 1")));
}

TEST_P(Gloo, ACheckDoesNotWaitForARankThatHasFailed) {
  EXPECT_THAT(RunCase("FailsWhilePeersCheck"),
              AllOf(FailsWith({"assertion"}), Says("at EXPECT_REPLICATED()"),
                    Not(Says("deadline"))));
}

TEST_P(Gloo, ALackOfParityIsOneCause) {
  EXPECT_THAT(RunCase("SumsWhereItShouldAverage"),
              AllOf(FailsWith({"parity"}),
                    Says("[lockstep] parity: in step 1 of 3, the gradient of "
                         "\"weight\" on ranks 0-1 is 2 times "
                         "that of one process (factor W)\n")));
}

TEST_P(Gloo, AHardKillLeavesNoStoreOrSharedMemory) {
  Subject subject("gloo_subject",
                  {"--gtest_filter=*.WaitsToBeKilled", "--lockstep_live_output",
                   "--lockstep_start=" + GetParam()});
  subject.AwaitOutput("waiting 1");
  kill(subject.pid(), SIGKILL);
  EXPECT_EQ(subject.Finish(/*orphans=*/1).status.signal, SIGKILL);
}

}  // namespace
}  // namespace lockstep::e2e
