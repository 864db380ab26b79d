// Tests the verdict for each way in which a rank can fail.

#include <string>

#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Not;

class Verdicts : public EachStartMethod {
 protected:
  // Runs the case `name`, and checks that the next test runs normally.
  static Outcome RunCase(const std::string& name,
                         const Variables& variables = {}) {
    Outcome outcome =
        RunCases("failing_subject", name + ":Last.Passes", {}, variables);
    EXPECT_THAT(outcome.Passed(), testing::Contains("Last.Passes"));
    return outcome;
  }
};

LOCKSTEP_FOR_EACH_START_METHOD(Verdicts);

TEST_P(Verdicts, AFailureKeepsItsPlaceAndGainsItsRank) {
  EXPECT_THAT(RunCase("Assertion.OnOneRank"),
              AllOf(FailsWith({"assertion"}),
                    SaysLike("failing_subject.cc:[0-9]+: Failure\n"
                             ".lockstep. assertion: rank 1 failed in the test "
                             "body\n  Expected: .*odd one"),
                    Says("rerun: framework/e2e/failing_subject "
                         "--gtest_filter=Assertion.OnOneRank "
                         "--lockstep_seed=1234")));
}

TEST_P(Verdicts, TheSameFailureIsPrintedOnce) {
  const Outcome outcome = RunCase("Assertion.SameOnMany");
  EXPECT_THAT(outcome, AllOf(FailsWith({"assertion"}), Says("ranks 0,2-3")));
  EXPECT_EQ(outcome.Count("the same words"), 1);
}

TEST_P(Verdicts, DifferentValuesAtOnePlaceAreOneCause) {
  EXPECT_THAT(RunCase("Assertion.DifferentValues"),
              AllOf(FailsWith({"assertion"}), Says("Which is: 0"),
                    Says("Which is: 1")));
}

TEST_P(Verdicts, TheFirstCauseIsOnTop) {
  EXPECT_THAT(RunCase("Assertion.FirstOnTop"),
              AllOf(FailsWith({"assertion", "assertion"}),
                    SaysLike("rank 1 failed.*first.*rank 0 failed.*second")));
}

TEST_P(Verdicts, PeersDoNotWaitForAFailedRank) {
  EXPECT_THAT(
      RunCase("Assertion.PeersAtBarrier"),
      AllOf(
          FailsWith({"assertion"}),
          Says("ranks 0,2: stopped by Lockstep in the test body, at Sync()")));
  EXPECT_THAT(RunCase("Assertion.PeerHangs"),
              AllOf(FailsWith({"assertion"}),
                    Says("rank 0: stopped by Lockstep in the test body")));
}

TEST_P(Verdicts, ATeardownBarrierDoesNotPairWithOneOfTheBody) {
  EXPECT_THAT(RunCase("BarrierInTearDown.AfterFailure"),
              AllOf(FailsWith({"assertion"}), Not(Says("never reached"))));
}

TEST_P(Verdicts, FailuresCountWhereverTheyHappen) {
  EXPECT_THAT(RunCase("Assertion.InThread"),
              AllOf(FailsWith({"assertion"}), Says("in the helper")));
  EXPECT_THAT(RunCase("Assertion.InChildProcess"),
              AllOf(FailsWith({"assertion"}), Says("from the child")));
  EXPECT_THAT(RunCase("Assertion.AfterTheVerdict"),
              AllOf(FailsWith({"assertion"}), Says("too late")));
}

TEST_P(Verdicts, ALongErrorIsCutAndBlocksNothing) {
  const Outcome outcome = RunCase("Assertion.LongMessage");
  EXPECT_THAT(outcome, AllOf(FailsWith({"assertion"}), Says("startxxx"),
                             Says("xxxfinish"), Says("bytes cut")));
  EXPECT_LT(outcome.output.size(), 100'000);
}

TEST_P(Verdicts, ManyFailuresDoNotHideTheLast) {
  EXPECT_THAT(RunCase("Assertion.VeryMany"),
              AllOf(FailsWith({"assertion", "exception"}),
                    Says("the last straw"), Says("4000 later failures")));
}

TEST_P(Verdicts, MocksAreVerified) {
  EXPECT_THAT(RunCase("Mock.Unmet"),
              AllOf(FailsWith({"assertion"}), Says("rank 1 failed"),
                    Says("never called")));
  EXPECT_THAT(RunCase("Mock.GlobalUnmet"),
              AllOf(FailsWith({"assertion"}), Says("never called")));
  EXPECT_THAT(RunCase("Mock.GlobalMet"), Passes());
  EXPECT_THAT(RunCase("Mock.UnmetAndAllowedToLeak"), Passes());
  EXPECT_THAT(RunCase("Mock.UnmetAndLeaked"),
              GetParam() == "fork"
                  ? AllOf(FailsWith({"assertion"}), Says("never called"))
                  : AllOf(FailsWith({"early-exit"}), Says("leaked mock")));
}

TEST_P(Verdicts, LeaveToLeakExcusesNoMockThatWouldBeDestroyed) {
  const auto is_unmet = AllOf(FailsWith({"assertion"}), Says("never called"));
  EXPECT_THAT(RunCase("Mock.GlobalUnmetAndAllowedToLeak"), is_unmet);
  for (const char* name : {"Mock.GlobalUnmet", "Mock.UnmetAndOwnedByAGlobal"}) {
    EXPECT_THAT(
        RunCases("failing_subject", name, {"--gmock_catch_leaked_mocks=0"}),
        is_unmet);
  }
}

TEST_P(Verdicts, AMockMayOwnItself) {
  EXPECT_THAT(RunCase("Mock.MetAndOwnedByItself"),
              GetParam() == "fork"
                  ? Passes()
                  : AllOf(FailsWith({"early-exit"}), Says("leaked mock")));
}

TEST_P(Verdicts, AnExceptionShowsWhereItWasThrown) {
  EXPECT_THAT(
      RunCase("Exception.FromBody"),
      AllOf(FailsWith({"exception"}),
            Says("rank 1 threw std::out_of_range in the test body"),
            Says("no such shard"),
            SaysLike("#0 [^\n]*ThrowFromHelper  framework/e2e/"
                     "failing_subject.cc:[0-9]+\n *#1 [^\n]*TestBody[^#]*$")));
  EXPECT_THAT(RunCase("Exception.NotStandard"),
              AllOf(FailsWith({"exception"}), Says("threw int")));
}

TEST_P(Verdicts, AnExceptionIsKnownBeforeItsUnwindingBlocks) {
  EXPECT_THAT(RunCase("Exception.UnwindingBlocks"),
              AllOf(FailsWith({"exception"}), Says("no such shard"),
                    Says("ranks 0-1: stopped by Lockstep")));
  EXPECT_THAT(RunCase("Exception.CaughtByTheTest"), Passes());
}

TEST_P(Verdicts, AnyExceptionWithWordsShowsThem) {
  EXPECT_THAT(RunCase("Exception.OddKinds"),
              AllOf(Says("threw char const* in the test body\n  plain words"),
                    Says("threw std::string in the test body\n  string words"),
                    Says("outer words\n  caused by std::out_of_range: no")));
}

TEST_P(Verdicts, AnExceptionInTheFixtureNamesItsStep) {
  for (const auto& [step, where] :
       Variables{{"SetUpTestSuite", "start-up (SetUpTestSuite())"},
                 {"constructor", "start-up (the fixture's constructor)"},
                 {"SetUp", "start-up (SetUp())"},
                 {"TearDown", "teardown (TearDown())"},
                 {"TearDownTestSuite", "teardown (TearDownTestSuite())"}}) {
    EXPECT_THAT(RunCase("Fixture.Misbehaves", {{"MISBEHAVE", step + " throw"}}),
                AllOf(FailsWith({"exception"}),
                      Says("rank 1 threw std::runtime_error in " + where)));
  }
}

TEST_P(Verdicts, ACrashShowsItsStackAndTheLastOutput) {
  EXPECT_THAT(RunCase("Crash.NullPointer"),
              AllOf(FailsWith({"crash"}), Says("rank 1 died of SIGSEGV"),
                    SaysLike("#0 [^\n]*WriteThroughNull  framework/e2e/"
                             "failing_subject.cc:[0-9]+"),
                    Says("[rank 1] last words of 1")));
  EXPECT_THAT(RunCase("Crash.StackOverflow"),
              AllOf(FailsWith({"crash"}), SaysLike("Recurse[^\n]* times")));
  EXPECT_THAT(RunCase("Exception.InThread"),
              AllOf(FailsWith({"crash"}), Says("ThrowFromHelper"),
                    Says("nothing caught std::out_of_range: no such shard")));
}

TEST_P(Verdicts, ACrashWithoutAStackSaysWhy) {
  EXPECT_THAT(RunCase("Crash.Killed"),
              AllOf(FailsWith({"crash"}), Says("rank 1 died of SIGKILL"),
                    Says("no stack: SIGKILL cannot be caught")));
}

TEST_P(Verdicts, ADeathAfterTheVerdictFails) {
  EXPECT_THAT(RunCase("Crash.AfterTheVerdict"),
              AllOf(FailsWith({"crash"}), Says("in teardown")));
  EXPECT_THAT(RunCase("Exit.WithThreeAfterTheVerdict"),
              AllOf(FailsWith({"early-exit"}), Says("status 3"),
                    Says("after its verdict")));
}

TEST_P(Verdicts, AFaultFailsTheTestUnlessAHandlerMendsIt) {
  const Variables handler = {{"OWN_HANDLER", "hangs"}};
  EXPECT_THAT(
      RunCase("Crash.InAThreadAsTheRankFinishes", handler),
      AllOf(FailsWith({"crash"}), SaysLike("SIGSEGV[^\n]* in the test body"),
            Says("WriteThroughNull")));
  EXPECT_THAT(RunCase("Crash.MendedByOwnHandler", handler), Passes());
  EXPECT_THAT(RunCase("Crash.AfterOneWasMended", {{"OWN_HANDLER", "returns"}}),
              AllOf(FailsWith({"crash"}), Says("WriteThroughNull"),
                    Not(Says("going in circles"))));
}

TEST_P(Verdicts, ADeathTestDoesNotPassForWantOfARank) {
  const Outcome set_up = RunCase("Threadsafe.FromSetUp");
  EXPECT_THAT(set_up, AllOf(FailsWith({"assertion"}), Says("it lived"),
                            Not(Says("abort")), Not(Says("cannot use"))));
  EXPECT_THAT(
      RunCase("Threadsafe.FromTheBody"),
      AllOf(FailsWith({"assertion"}), Says("cannot use the threadsafe style")));
}

TEST_P(Verdicts, ExitingWithZeroIsNoPass) {
  EXPECT_THAT(RunCase("Exit.WithZero"),
              AllOf(FailsWith({"early-exit"}),
                    Says("rank 1 exited with status 0 in the test body"),
                    SaysLike("#0 exit .*TestBody")));
  EXPECT_THAT(RunCase("Exit.AllQuietly"), FailsWith({"early-exit"}));
  EXPECT_THAT(RunCase("Exit.WhileAChildGoesOn"), FailsWith({"early-exit"}));
  EXPECT_THAT(RunCase("Exit.ClosesItsDescriptors"),
              AllOf(FailsWith({"early-exit"}), Says("file descriptor")));
}

TEST_P(Verdicts, RanksThatDieAtStartUpAreNoPass) {
  EXPECT_THAT(RunCase("Exit.BeforeMain"),
              AllOf(FailsWith({"early-exit"}), Says("in start-up")));
}

TEST_P(Verdicts, AllRanksMustSkipAlike) {
  const Outcome all = RunCase("Skip.All");
  EXPECT_THAT(all, AllOf(Passes(), Says("not today")));
  EXPECT_THAT(all.Skipped(), ElementsAre("Skip.All"));

  EXPECT_THAT(RunCase("Skip.One"),
              AllOf(FailsWith({"skip-mismatch"}), Says("only me"),
                    Says("rank 1 skipped and ranks 0,2 did not")));
  EXPECT_THAT(RunCase("Skip.OneWhilePeerWaits"),
              AllOf(FailsWith({"skip-mismatch"}), Says("stopped by Lockstep")));
}

TEST_P(Verdicts, AFailureOutranksASkip) {
  EXPECT_THAT(RunCase("Skip.OneAndOneFails"), FailsWith({"assertion"}));
}

TEST_P(Verdicts, TheForkServersDeathFailsOneTest) {
  // Only the fork server can reap a rank, so this rank becomes our orphan.
  Subject subject("failing_subject",
                  {"--gtest_filter=Leftovers.KillsTheForkServer:Last.Passes",
                   "--lockstep_start=" + GetParam()});
  const Outcome outcome = subject.Finish(/*orphans=*/1);
  EXPECT_THAT(outcome, AllOf(FailsWith({"error"}), Says("fork server died")));
  EXPECT_THAT(outcome.Passed(), ElementsAre("Last.Passes"));
}

TEST(ExpectedFailure, PassesOnlyIfItComesAsExpected) {
  const auto run = [](const std::string& name) {
    return RunProgram("failing_subject", {"--gtest_filter=Expected." + name});
  };
  EXPECT_THAT(run("AndSo"), AllOf(Passes(), Says("Failed as expected")));
  EXPECT_THAT(run("ButPasses"), AllOf(FailsWith({"error"}),
                                      Says("with exception, but it passed")));
  EXPECT_THAT(run("ButInOtherWords"),
              AllOf(FailsWith({"exception", "error"}),
                    Says("its report lacks \"no such shard\"")));
  EXPECT_THAT(run("AndAnotherCause"), Says("but it failed with assertion"));
  EXPECT_EQ(run("ButSkips").Skipped().size(), 1);
}

}  // namespace
}  // namespace lockstep::e2e
