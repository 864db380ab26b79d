// $SOAK_CASES tests, drawn from $SOAK_SEED, of which every tenth has a fault. A
// case's name ends in the kind with which it must fail, or in "pass".

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/torch.h"

namespace lockstep {
namespace {

constexpr int kSteps = 3;

enum Trouble {
  kSurvivedKill,
  kDelay,
  kShortFreeze,
  kRetriedCall,
  kFatalKill,
  kEndlessFreeze,
  kCorruption,
  kAbort,
  kSigkill,
  kExit,
  kDaemon,
  kAssertion,
  kMismatch,
  kNone,
};

// By Trouble.
constexpr const char* kVerdicts[] = {"pass",
                                     "pass",
                                     "pass",
                                     "pass",
                                     "exception",
                                     "deadlock",
                                     "replica_drift",
                                     "crash",
                                     "crash",
                                     "early_exit",
                                     "leak",
                                     "assertion",
                                     "collective_mismatch",
                                     "pass"};

struct Scenario {
  Trouble trouble = kNone;
  int size = 2;
  int rank = 0;
  int step = 1;
};

int Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : 1;
}

Scenario ScenarioOf(int number) {
  std::seed_seq seeds = {Variable("SOAK_SEED"), number};
  std::mt19937 random(seeds);
  const auto below = [&](int limit) {
    return static_cast<int>(random() % limit);
  };
  // The supervisor's descriptors are compared before the cases whose numbers
  // end in 2. It then has some for each prestarted rank, so those need one
  // size.
  const int size = number % 10 == 2 ? 2 : 2 + below(2);
  return {
      .trouble = number % 10 == 9 ? static_cast<Trouble>(below(kNone)) : kNone,
      .size = size,
      .rank = below(size),
      .step = 1 + below(kSteps)};
}

World WorldOf(const Scenario& scenario) {
  const auto [trouble, size, rank, step] = scenario;
  const Moment moment = BeforeCall(step);
  World world(size);
  switch (trouble) {
    case kSurvivedKill:
    case kFatalKill:
      return world.Inject(Fault::Kill(rank, moment));
    case kDelay:
      return world.Inject(Fault::Delay(rank, moment, absl::Milliseconds(250)));
    case kShortFreeze:
      return world.Inject(Fault::Freeze(rank, moment, absl::Milliseconds(250)));
    case kEndlessFreeze:
      return world.Inject(Fault::Freeze(rank, moment));
    case kRetriedCall:
      return world.Inject(Fault::FailCall(rank, moment));
    case kCorruption:
      return world.Inject(Fault::Corrupt(rank, moment));
    default:
      return world;
  }
}

void Misbehave(Trouble trouble) {
  if (trouble == kAbort) std::abort();
  if (trouble == kSigkill) std::raise(SIGKILL);
  if (trouble == kExit) std::exit(0);
  if (trouble == kDaemon && fork() == 0) {
    setsid();
    while (true) pause();
  }
  EXPECT_NE(trouble, kAssertion);
}

class Soak : public testing::TestWithParam<int> {};

DIST_TEST_P(Soak, Case, WorldOf(ScenarioOf(GetParam()))) {
  const Scenario scenario = ScenarioOf(GetParam());
  for (int step = 1; step <= kSteps; ++step) {
    const Trouble now = step == scenario.step ? scenario.trouble : kNone;
    const Trouble here = Rank() == scenario.rank ? now : kNone;
    Misbehave(here);
    std::vector<at::Tensor> values = {at::ones({here == kMismatch ? 5 : 4})};
    const auto sum = [&] { Group()->allreduce(values)->wait(); };
    if (now == kSurvivedKill || here == kRetriedCall) {
      EXPECT_THROW(sum(), std::exception);
    }
    if (now == kSurvivedKill) return;
    sum();
    ASSERT_REPLICATED(values[0]);
  }
}

INSTANTIATE_TEST_SUITE_P(, Soak, testing::Range(0, Variable("SOAK_CASES")),
                         [](const auto& each) {
                           return absl::StrCat(
                               each.param, "_must_",
                               kVerdicts[ScenarioOf(each.param).trouble]);
                         });

// Says before each test what the supervisor holds.
class Gauge : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    if (InRank()) return;
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != "RssAnon:") {
    }
    status >> word;
    const auto descriptors =
        std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    std::puts(absl::StrCat("holds ", word, " ", descriptors).c_str());
  }
};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::Init(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new lockstep::Gauge);
  return RUN_ALL_TESTS();
}
