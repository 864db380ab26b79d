#include "lockstep/harness/internal/supervisor/verdict/verdict.h"

#include <algorithm>
#include <csignal>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record_builder.h"

namespace lockstep::internal::inline verdict {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

constexpr char kClosed[] = "Connection closed by peer [127.0.0.1]:4";
constexpr char kDeadline[] = "the deadline of 1s";

std::vector<std::string> Causes(const TestRecordBuilder& builder) {
  const Verdict verdict = Judge(builder.record());
  std::vector<std::string> lines(verdict.causes.size());
  std::ranges::transform(verdict.causes, lines.begin(), [](const Cause& cause) {
    return absl::StrCat(KindName(cause.kind), ": ", cause.sentence);
  });
  return lines;
}

TEST(Judge, GivesAFindingItsOwnKindAndSentence) {
  const to_supervisor::AssertionFailed message{
      .finding = {.kind = Kind::kParity,
                  .sentence = "b is off",
                  .details = std::string("by ") + kClosed,
                  .whole_sentence = true}};
  const TestRecordBuilder builder = TestRecordBuilder(2)
                                        .Sends(1, message)
                                        .Sends(0, message)
                                        .Leaves(0)
                                        .Leaves(1);
  EXPECT_THAT(Causes(builder), ElementsAre("parity: b is off"));
  EXPECT_THAT(Judge(builder.record()).causes[0].details,
              ElementsAre(Field(&Detail::text, StartsWith("by Conn"))));
}

TEST(Judge, LeavesOutAnExceptionThatRepeatsAFindingButNeverPassesIt) {
  const ExceptionThrown copy{.type = "Error", .already_reported = true};
  TestRecordBuilder builder(1);
  builder.Sends(
      0, Finding{.kind = Kind::kDeadlock, .sentence = "hung", .refusal = true});
  const Verdict verdict = Judge(builder.Sends(0, copy).Leaves(0).record());
  EXPECT_THAT(verdict.causes,
              ElementsAre(Field(&Cause::kind, Kind::kDeadlock)));
  EXPECT_THAT(verdict.consequences, IsEmpty());
  EXPECT_THAT(Causes(TestRecordBuilder(1).Sends(0, copy).Leaves(0)),
              ElementsAre(StartsWith("error")));
}

TEST(Judge, PassesRanksThatFinishAndExitWithZero) {
  const Verdict verdict =
      Judge(TestRecordBuilder(2).Leaves(1).Leaves(0).record());
  EXPECT_THAT(verdict.causes, IsEmpty());
  EXPECT_FALSE(verdict.skip.has_value());
}

TEST(Judge, DoesNotPassForWantOfNews) {
  EXPECT_THAT(Causes(TestRecordBuilder(0)), ElementsAre(StartsWith("error")));
  EXPECT_THAT(Causes(TestRecordBuilder(2).Leaves(0)),
              ElementsAre(StartsWith("error")));
  EXPECT_THAT(Causes(TestRecordBuilder(1).Finishes(0)),
              ElementsAre(StartsWith("error")));
}

TEST(Judge, DoesNotPassARankThatExitsBeforeItsSuiteIsTornDown) {
  EXPECT_THAT(Causes(TestRecordBuilder(1).FinishesCase(0).Ends(0)),
              ElementsAre(StartsWith("early-exit")));
}

TEST(Judge, BelievesARankThatKnowsOfAFailureWeMissed) {
  EXPECT_THAT(Causes(TestRecordBuilder(1)
                         .Sends(0, to_supervisor::Finished{.failed = true})
                         .Ends(0)),
              ElementsAre(StartsWith("assertion")));
}

TEST(Judge, JoinsFailuresByPlaceAndOrdersThemByTime) {
  EXPECT_THAT(
      Causes(TestRecordBuilder(3).Fails(2, "x", 9).Fails(1, "y", 5).Fails(
          0, "z", 9)),
      ElementsAre("assertion: ranks 0,2 failed in the test body",
                  "assertion: rank 1 failed in the test body"));
}

TEST(Judge, ALostConnectionThatIsReportedBeforeTheDeathIsItsConsequence) {
  TestRecordBuilder builder(2);
  builder.Throws(0, absl::StrCat("[/build/pair.cc:5] ", kClosed, ". Advice"))
      .Fails(0, "later");
  builder.Ends(1, ExitStatus::Killed(SIGKILL));
  EXPECT_THAT(Causes(builder), ElementsAre(StartsWith("crash: rank 1")));
  EXPECT_THAT(
      Judge(builder.record()).consequences,
      ElementsAre(
          Field(&Detail::text,
                absl::StrCat("lost a connection in the test body: ", kClosed)),
          Field(&Detail::text, HasSubstr("later"))));
}

TEST(Judge, ADeathBySigpipeIsALostConnection) {
  TestRecordBuilder builder(2);
  builder.Ends(0, ExitStatus::Killed(SIGPIPE));
  EXPECT_THAT(Causes(TestRecordBuilder(builder).Leaves(1)),
              ElementsAre(StartsWith("crash: rank 0 died of SIGPIPE")));
  EXPECT_THAT(Causes(builder.Ends(1, ExitStatus::Killed(SIGKILL))),
              ElementsAre(StartsWith("crash: rank 1 died of SIGKILL")));
}

TEST(Judge, ALostConnectionThatNothingExplainsIsTheCause) {
  EXPECT_THAT(
      Causes(TestRecordBuilder(2).Throws(0, kClosed).Leaves(0).Leaves(1)),
      ElementsAre(StartsWith("exception: rank 0")));
  EXPECT_THAT(
      Causes(TestRecordBuilder(2).Throws(0, kClosed).Fails(1, "afterwards")),
      ElementsAre(StartsWith("exception: rank 0"),
                  StartsWith("assertion: rank 1")));
}

TEST(Judge, ALostConnectionIsNotBlamedOnAMuchLaterThrowOrFault) {
  TestRecordBuilder builder(2);
  builder.Throws(0, "Connection refused");
  EXPECT_THAT(Causes(TestRecordBuilder(builder).Throws(1, "rethrown")),
              ElementsAre(StartsWith("exception: rank 1")));
  builder.Pauses(absl::Milliseconds(100));
  EXPECT_THAT(Causes(TestRecordBuilder(builder).Throws(1, "later")),
              ElementsAre(StartsWith("exception: ranks 0-1")));
  EXPECT_THAT(Causes(builder.Faults(1, SIGSEGV)),
              ElementsAre(StartsWith("exception: rank 0"),
                          StartsWith("crash: rank 1")));
}

TEST(Judge, AFailureOutranksASkipMismatchWhichOutranksATimeout) {
  TestRecordBuilder builder(3);
  EXPECT_THAT(Causes(TestRecordBuilder(builder).IsStopped(kDeadline)),
              ElementsAre("timeout: the deadline of 1s passed with ranks 0-2 "
                          "in the test body"));
  builder.Skips(0);
  EXPECT_THAT(Causes(TestRecordBuilder(builder).IsStopped(kDeadline)),
              ElementsAre(StartsWith("skip-mismatch")));
  builder.Fails(1, "x");
  EXPECT_THAT(Causes(builder.IsStopped(kDeadline)),
              ElementsAre(StartsWith("assertion")));
}

TEST(Judge, ARankThatSkipsAndThenHangsIsNoSkip) {
  EXPECT_THAT(Causes(TestRecordBuilder(1).Skips(0).IsStopped(kDeadline)),
              ElementsAre(StartsWith("timeout")));
}

TEST(Judge, WhatOurStopCausesIsNoCause) {
  TestRecordBuilder builder(3);
  builder.Throws(0, "first").IsStopped().Fails(1, "interrupted");
  builder.Ends(2, ExitStatus::Killed(SIGTERM));
  EXPECT_THAT(Causes(builder), ElementsAre(StartsWith("exception: rank 0")));
}

TEST(Judge, ACrashUnderWayAtTheStopIsStillACrash) {
  TestRecordBuilder builder(1);
  builder.Faults(0, SIGSEGV).IsStopped(kDeadline);
  builder.Ends(0, ExitStatus::Killed(SIGSEGV));
  EXPECT_THAT(Causes(builder), ElementsAre(StartsWith("crash")));
}

TEST(Judge, AFaultIsACrashWhereItHappenedHoweverTheRankEnds) {
  TestRecordBuilder builder(1);
  builder.Faults(0, SIGBUS).TearsDown(0);
  for (const TestRecordBuilder& ending :
       {TestRecordBuilder(builder).Leaves(0),
        TestRecordBuilder(builder).IsStopped(kDeadline),
        TestRecordBuilder(builder).Ends(0, ExitStatus::Killed(SIGALRM))}) {
    EXPECT_THAT(Causes(ending),
                ElementsAre(testing::MatchesRegex(
                    "crash: rank 0 died of SIGBUS.* in the test body")));
  }
  EXPECT_THAT(
      Causes(
          builder.Sends(0, CrashReport(crash_report::Recovered())).Leaves(0)),
      IsEmpty());
}

TEST(Judge, AnExitSaysWhetherItCameBeforeTheVerdict) {
  EXPECT_THAT(Causes(TestRecordBuilder(1).Ends(0)),
              ElementsAre(testing::EndsWith("before its verdict")));
  EXPECT_THAT(
      Causes(TestRecordBuilder(1).Finishes(0).Ends(0, ExitStatus::Exited(2))),
      ElementsAre(testing::EndsWith("after its verdict")));
}

TEST(Judge, ADeadlineThatInterruptedNoRankIsNoTimeout) {
  EXPECT_THAT(Causes(TestRecordBuilder(1).Leaves(0).IsStopped(kDeadline)),
              IsEmpty());
}

TEST(Judge, ACommonSkipKeepsEveryReason) {
  TestRecordBuilder builder(3);
  builder.Skips(0, "a").Skips(1, "b").Skips(2, "a").Leaves(0).Leaves(1).Leaves(
      2);
  EXPECT_EQ(Judge(builder.record()).skip.value().message,
            "ranks 0,2: a\nrank 1: b");
}

// A random run of a test, with few flaws, and what its verdict must be.
struct RandomRun {
  explicit RandomRun(unsigned seed)
      : random(seed), size(1 + static_cast<int>(random() % 4)), builder(size) {
    const bool all_skip = OneIn(4);
    for (int rank = 0; rank < size; ++rank) {
      if (all_skip != OneIn(12)) {
        builder.Skips(rank);
        ++skips;
      }
      RunToExit(rank);
    }
    if (flawed && OneIn(2)) builder.IsStopped(OneIn(2) ? kDeadline : "");
  }

  bool OneIn(unsigned count) { return random() % count == 0; }

  bool Flaw() {
    const bool now = OneIn(25);
    flawed = flawed || now;
    return now;
  }

  void RunToExit(int rank) {
    if (Flaw()) builder.Fails(rank, OneIn(2) ? kClosed : "wrong");
    if (Flaw()) builder.Throws(rank, OneIn(2) ? kClosed : "thrown");
    if (Flaw()) builder.Faults(rank, SIGSEGV);
    if (!Flaw()) builder.Finishes(rank);
    if (Flaw()) builder.Fails(rank, OneIn(2) ? kClosed : "late");
    if (Flaw()) return;
    builder.Ends(rank, Flaw()   ? ExitStatus::Killed(SIGSEGV)
                       : Flaw() ? ExitStatus::Exited(1)
                                : ExitStatus::Exited(0));
  }

  std::mt19937 random;
  int size;
  TestRecordBuilder builder;
  int skips = 0;
  bool flawed = false;
};

TEST(Judge, PassesOrSkipsExactlyTheFlawlessRuns) {
  int good = 0;
  constexpr int kRuns = 20'000;
  for (int seed = 0; seed < kRuns; ++seed) {
    const RandomRun made(seed);
    const Verdict verdict = Judge(made.builder.record());
    const bool ok = !made.flawed && made.skips % made.size == 0;
    ASSERT_EQ(verdict.causes.empty(), ok) << "seed " << seed;
    ASSERT_EQ(verdict.skip.has_value(), ok && made.skips > 0) << seed;
    good += ok ? 1 : 0;
  }
  EXPECT_GT(good, kRuns / 4);
  EXPECT_LT(good, kRuns * 3 / 4);
}

}  // namespace
}  // namespace lockstep::internal::inline verdict
