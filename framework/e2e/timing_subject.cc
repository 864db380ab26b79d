// Tests with races and injected faults. They do not use LibTorch.

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/time/clock.h"
#include "lockstep/lockstep.h"

namespace lockstep {
namespace {

// Polls for the file for a while, which usually hides a missing barrier.
bool Appears(const std::filesystem::path& path) {
  for (int i = 0; i < 20 && !std::filesystem::exists(path); ++i)
    absl::SleepFor(absl::Milliseconds(10));
  return std::filesystem::exists(path);
}

void Race() {
  Sync();
  FaultPoint("loaded");
  Sync();
  FaultPoint("<saving>");
  if (Rank() == 1) std::ofstream(SharedDir() / "file") << 1;
  EXPECT_TRUE(Appears(SharedDir() / "file"));
}

DIST_TEST(Race, Plain, World(3)) { Race(); }
DIST_TEST(Race, Explored, World(3).Explore(5)) { Race(); }
DIST_TEST(Race, Expected,
          World(3).Explore(5).FailsWith(FailureKind::kAssertion,
                                        {"fails when rank 1 is late"})) {
  Race();
}

// Rank 1 never sleeps, so the injected delays add up to more than the timeout.
DIST_TEST(Correct, Polls, World(2).Timeout(absl::Seconds(1))) {
  for (int i = 0; i < 3; ++i) FaultPoint("step");
  if (Rank() == 0) std::ofstream(SharedDir() / "file") << 1;
  while (!Appears(SharedDir() / "file")) {
  }
}

DIST_TEST(Correct, Meets, World(2)) {
  std::printf("rank %d ran under \"%s\"\n", Rank(),
              std::getenv("UNDER") != nullptr ? std::getenv("UNDER") : "");
  Sync();
}

// Rank 1 takes longer than an injected delay lasts, as it would under valgrind.
DIST_TEST(Race, AgainstASlowRank, World(2)) {
  if (Rank() == 1) {
    absl::SleepFor(absl::Seconds(1));
    std::ofstream(SharedDir() / "file") << 1;
  }
  if (Rank() == 0) {
    EXPECT_FALSE(std::filesystem::exists(SharedDir() / "file"));
  }
}

DIST_TEST(Correct, InAHurry, World(2).Timeout(absl::Nanoseconds(1))) { Sync(); }

DIST_TEST(Wrong, Always, World(2)) { EXPECT_EQ(Rank(), 0); }

DIST_TEST(Wrong, AfterAKill,
          World(2).Inject(Fault::Kill(1, AtPoint("\"end\"\xff")))) {
  Sync();
  FaultPoint("\"end\"\xff");
  Sync();
  FAIL() << "nobody took over";
}

DIST_TEST(Wrong, BeforeItsFault,
          World(2)
              .Inject(Fault::Kill(1, AtPoint("late")))
              .FailsWith(FailureKind::kAssertion)) {
  FAIL();
}

DIST_TEST(Wrong, WithoutASurvivor,
          World(1).Inject(Fault::Kill(0, AtPoint("end")))) {
  FaultPoint("end");
}

DIST_TEST(Wrong, AsItNeverTimesOut,
          World(1).Timeout(absl::Hours(1)).FailsWith(FailureKind::kTimeout)) {
  absl::SleepFor(absl::Minutes(1));
}

DIST_TEST(Bad, Rank, World(2, 3).Inject(Fault::Kill(2, BeforeCall(1)))) {}
DIST_TEST(Bad, Number, World(2).Inject(Fault::Kill(0, AfterCall(0)))) {}
DIST_TEST(Bad, Delay,
          World(2).Inject(Fault::Delay(0, AtPoint("p"),
                                       absl::InfiniteDuration()))) {}
DIST_TEST(Bad, Death, World(2).ExpectDeath(-1)) {}
DIST_TEST(Bad, Schedules, World(2).Explore(-1)) {}

// Only a forked rank has this from the main process.
const pid_t kLoadedBy = getpid();

DIST_TEST(Wrong, IfSpawned, World(2).Explore(1)) {
  EXPECT_NE(kLoadedBy, getpid());
}

DIST_TEST(Wrong, WithoutACallToFail,
          World(2).Inject(Fault::Kill(kEachRank, BeforeEachCall()))) {}

DIST_TEST(Wrong, BeforeItsLaterPhase,
          World(2)
              .Then(2)
              .Inject(Fault::Kill(1, AtPoint("p")))
              .FailsWith(FailureKind::kAssertion)) {
  FAIL();
}

DIST_TEST(Wrong, BeforeItsSweep,
          World(2)
              .Inject(Fault::Kill(1, BeforeEachCall()))
              .FailsWith(FailureKind::kAssertion)) {
  FAIL();
}

DIST_TEST(Bad, Then, World(2).Then(0)) {}
DIST_TEST(Bad, Phase,
          World(2).Inject(Fault::Kill(0, AtPoint("p")).InPhase(1))) {}
DIST_TEST(Bad, RankOfAPhase,
          World(3).Then(2).Inject(Fault::Kill(2, AtPoint("p")).InPhase(1))) {}
DIST_TEST(Bad, EachRank,
          World(2).Inject(Fault::Kill(kEachRank, BeforeCall(1)))) {}
DIST_TEST(Bad, TwoSweeps,
          World(2).Inject(Fault::Kill(0, BeforeEachCall()),
                          Fault::Kill(1, AfterEachCall()))) {}

}  // namespace
}  // namespace lockstep
