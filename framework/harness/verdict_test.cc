#include "lockstep/harness/verdict.h"

#include <algorithm>
#include <csignal>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/harness/story.h"

namespace lockstep::internal {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

constexpr char kClosed[] = "Connection closed by peer [127.0.0.1]:4";
constexpr char kDeadline[] = "the deadline of 1s";

std::vector<std::string> Causes(const Story& story) {
  const Verdict verdict = Judge(story.record());
  std::vector<std::string> lines(verdict.causes.size());
  std::ranges::transform(verdict.causes, lines.begin(), [](const Cause& cause) {
    return absl::StrCat(KindName(cause.kind), ": ", cause.sentence);
  });
  return lines;
}

TEST(Judge, GivesAFindingItsOwnKindAndSentence) {
  const std::string message =
      ToMessage({Kind::kParity, "a\nb is off", std::string("by ") + kClosed});
  const Story story =
      Story(2).Fails(1, message).Fails(0, message).Leaves(0).Leaves(1);
  EXPECT_THAT(Causes(story), ElementsAre("parity: a\\nb is off"));
  EXPECT_THAT(Judge(story.record()).causes[0].details,
              ElementsAre(Field(&Detail::text, StartsWith("by Conn"))));
}

TEST(Judge, PassesRanksThatFinishAndExitWithZero) {
  const Verdict verdict = Judge(Story(2).Leaves(1).Leaves(0).record());
  EXPECT_THAT(verdict.causes, IsEmpty());
  EXPECT_FALSE(verdict.skip.has_value());
}

TEST(Judge, DoesNotPassForWantOfNews) {
  EXPECT_THAT(Causes(Story(0)), ElementsAre(StartsWith("error")));
  EXPECT_THAT(Causes(Story(2).Leaves(0)), ElementsAre(StartsWith("error")));
  EXPECT_THAT(Causes(Story(1).Finishes(0)), ElementsAre(StartsWith("error")));
}

TEST(Judge, BelievesARankThatKnowsOfAFailureWeMissed) {
  EXPECT_THAT(Causes(Story(1).Tells(0, kFinished, {}, 1).Ends(0)),
              ElementsAre(StartsWith("assertion")));
}

TEST(Judge, JoinsFailuresByPlaceAndOrdersThemByTime) {
  EXPECT_THAT(
      Causes(Story(3).Fails(2, "x", 9).Fails(1, "y", 5).Fails(0, "z", 9)),
      ElementsAre("assertion: ranks 0,2 failed in the test body",
                  "assertion: rank 1 failed in the test body"));
}

TEST(Judge, ALostConnectionThatIsReportedBeforeTheDeathIsItsConsequence) {
  Story story(2);
  story.Throws(0, absl::StrCat("[/build/pair.cc:5] ", kClosed, ". Advice"))
      .Fails(0, "later");
  story.Ends(1, ExitStatus::Killed(SIGKILL));
  EXPECT_THAT(Causes(story), ElementsAre(StartsWith("crash: rank 1")));
  EXPECT_THAT(
      Judge(story.record()).consequences,
      ElementsAre(
          Field(&Detail::text,
                absl::StrCat("lost a connection in the test body: ", kClosed)),
          Field(&Detail::text, HasSubstr("later"))));
}

TEST(Judge, ADeathBySigpipeIsALostConnection) {
  Story story(2);
  story.Ends(0, ExitStatus::Killed(SIGPIPE));
  EXPECT_THAT(Causes(Story(story).Leaves(1)),
              ElementsAre(StartsWith("crash: rank 0 died of SIGPIPE")));
  EXPECT_THAT(Causes(story.Ends(1, ExitStatus::Killed(SIGKILL))),
              ElementsAre(StartsWith("crash: rank 1 died of SIGKILL")));
}

TEST(Judge, ALostConnectionThatNothingExplainsIsTheCause) {
  EXPECT_THAT(Causes(Story(2).Throws(0, kClosed).Leaves(0).Leaves(1)),
              ElementsAre(StartsWith("exception: rank 0")));
  EXPECT_THAT(Causes(Story(2).Throws(0, kClosed).Fails(1, "afterwards")),
              ElementsAre(StartsWith("exception: rank 0"),
                          StartsWith("assertion: rank 1")));
}

TEST(Judge, ALostConnectionIsNotBlamedOnAMuchLaterThrowOrFault) {
  Story story(2);
  story.Throws(0, "Connection refused");
  EXPECT_THAT(Causes(Story(story).Throws(1, "rethrown")),
              ElementsAre(StartsWith("exception: rank 1")));
  story.Pauses(absl::Milliseconds(100));
  EXPECT_THAT(Causes(Story(story).Throws(1, "later")),
              ElementsAre(StartsWith("exception: ranks 0-1")));
  EXPECT_THAT(Causes(story.Tells(1, kFatalSignal, {}, SIGSEGV)),
              ElementsAre(StartsWith("exception: rank 0"),
                          StartsWith("crash: rank 1")));
}

TEST(Judge, AFailureOutranksASkipMismatchWhichOutranksATimeout) {
  Story story(3);
  EXPECT_THAT(Causes(Story(story).IsStopped(kDeadline)),
              ElementsAre("timeout: the deadline of 1s passed with ranks 0-2 "
                          "in the test body"));
  story.Skips(0);
  EXPECT_THAT(Causes(Story(story).IsStopped(kDeadline)),
              ElementsAre(StartsWith("skip-mismatch")));
  story.Fails(1, "x");
  EXPECT_THAT(Causes(story.IsStopped(kDeadline)),
              ElementsAre(StartsWith("assertion")));
}

TEST(Judge, ARankThatSkipsAndThenHangsIsNoSkip) {
  EXPECT_THAT(Causes(Story(1).Skips(0).IsStopped(kDeadline)),
              ElementsAre(StartsWith("timeout")));
}

TEST(Judge, WhatOurStopCausesIsNoCause) {
  Story story(3);
  story.Throws(0, "first").IsStopped().Fails(1, "interrupted");
  story.Ends(2, ExitStatus::Killed(SIGTERM));
  EXPECT_THAT(Causes(story), ElementsAre(StartsWith("exception: rank 0")));
}

TEST(Judge, ACrashUnderWayAtTheStopIsStillACrash) {
  Story story(1);
  story.Tells(0, kFatalSignal, {}, SIGSEGV).IsStopped(kDeadline);
  story.Ends(0, ExitStatus::Killed(SIGSEGV));
  EXPECT_THAT(Causes(story), ElementsAre(StartsWith("crash")));
}

TEST(Judge, AFaultIsACrashWhereItHappenedHoweverTheRankEnds) {
  Story story(1);
  story.Tells(0, kFatalSignal, {}, SIGBUS).TearsDown(0);
  for (const Story& ending :
       {Story(story).Leaves(0), Story(story).IsStopped(kDeadline),
        Story(story).Ends(0, ExitStatus::Killed(SIGALRM))}) {
    EXPECT_THAT(Causes(ending),
                ElementsAre(testing::MatchesRegex(
                    "crash: rank 0 died of SIGBUS.* in the test body")));
  }
  EXPECT_THAT(Causes(story.Tells(0, kRecovered).Leaves(0)), IsEmpty());
}

TEST(Judge, AnExitSaysWhetherItCameBeforeTheVerdict) {
  EXPECT_THAT(Causes(Story(1).Ends(0)),
              ElementsAre(testing::EndsWith("before its verdict")));
  EXPECT_THAT(Causes(Story(1).Finishes(0).Ends(0, ExitStatus::Exited(2))),
              ElementsAre(testing::EndsWith("after its verdict")));
}

TEST(Judge, ADeadlineThatInterruptedNoRankIsNoTimeout) {
  EXPECT_THAT(Causes(Story(1).Leaves(0).IsStopped(kDeadline)), IsEmpty());
}

TEST(Judge, ACommonSkipKeepsEveryReason) {
  Story story(3);
  story.Skips(0, "a").Skips(1, "b").Skips(2, "a").Leaves(0).Leaves(1).Leaves(2);
  EXPECT_EQ(Judge(story.record()).skip.value().message,
            "ranks 0,2: a\nrank 1: b");
}

// Ranks' lives, mostly good ones, and what the verdict on them must be.
struct RandomStory {
  explicit RandomStory(unsigned seed)
      : random(seed), size(1 + static_cast<int>(random() % 4)), story(size) {
    const bool all_skip = OneIn(4);
    for (int rank = 0; rank < size; ++rank) {
      if (all_skip != OneIn(12)) {
        story.Skips(rank);
        ++skips;
      }
      Live(rank);
    }
    if (flawed && OneIn(2)) story.IsStopped(OneIn(2) ? kDeadline : "");
  }

  bool OneIn(unsigned count) { return random() % count == 0; }

  bool Flaw() {
    const bool now = OneIn(25);
    flawed = flawed || now;
    return now;
  }

  void Live(int rank) {
    if (Flaw()) story.Fails(rank, OneIn(2) ? kClosed : "wrong");
    if (Flaw()) story.Throws(rank, OneIn(2) ? kClosed : "thrown");
    if (Flaw()) story.Tells(rank, kFatalSignal, {}, SIGSEGV);
    if (!Flaw()) story.Finishes(rank);
    if (Flaw()) story.Fails(rank, OneIn(2) ? kClosed : "late");
    if (Flaw()) return;
    story.Ends(rank, Flaw()   ? ExitStatus::Killed(SIGSEGV)
                     : Flaw() ? ExitStatus::Exited(1)
                              : ExitStatus::Exited(0));
  }

  std::mt19937 random;
  int size;
  Story story;
  int skips = 0;
  bool flawed = false;
};

TEST(Judge, PassesOrSkipsExactlyTheFlawlessStories) {
  int good = 0;
  constexpr int kStories = 20'000;
  for (int seed = 0; seed < kStories; ++seed) {
    const RandomStory made(seed);
    const Verdict verdict = Judge(made.story.record());
    const bool ok = !made.flawed && made.skips % made.size == 0;
    ASSERT_EQ(verdict.causes.empty(), ok) << "seed " << seed;
    ASSERT_EQ(verdict.skip.has_value(), ok && made.skips > 0) << seed;
    good += ok ? 1 : 0;
  }
  EXPECT_GT(good, kStories / 4);
  EXPECT_LT(good, kStories * 3 / 4);
}

}  // namespace
}  // namespace lockstep::internal
