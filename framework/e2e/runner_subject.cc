// Tests with requirements, and tests that reuse their ranks. They do not use
// LibTorch. The simulated machine has a GPU for each letter of $GPUS, and that
// letter is its UUID.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string_view>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lockstep/lockstep.h"

namespace lockstep {
namespace {

std::string_view Variable(const char* name) {
  return absl::NullSafeStringView(std::getenv(name));
}

DIST_TEST(Needs, Nothing, World(2)) {}
DIST_TEST(Needs, Gpus, World(1, 4).Backends(Backend::kNccl)) {}
DIST_TEST(Needs, ToBeAlone, World(1).RunIf(Standalone())) {}
DIST_TEST(Needs, Data, World(1).RunIf(Predicate("the \"big\" data\xff", [] {
  return false;
}))) {}
DIST_TEST(Needs, ToSkip, World(2)) { GTEST_SKIP() << "not today"; }
TEST(Needs, ToSkipPlainly) { GTEST_SKIP() << "not today"; }
TEST_IF(Needs, AGpuPlainly, MinGpus(1)) {}

DIST_TEST(Senseless, World, World(0)) {}

// Keeps its GPUs for as long as the file $HOLD exists.
void Hold() {
  absl::PrintF("sees GPUs <%s>\n", Variable("CUDA_VISIBLE_DEVICES"));
  std::fflush(stdout);
  while (std::filesystem::exists(Variable("HOLD")))
    absl::SleepFor(absl::Milliseconds(5));
}

DIST_TEST(Leases, None, World(1)) { Hold(); }
DIST_TEST(Leases, One, World(1).RunIf(MinGpus(1))) { Hold(); }
DIST_TEST(Leases, Two, World(2).Backends(Backend::kNccl)) { Hold(); }
DIST_TEST(Leases, Shared, World(3).Backends(Backend::kNcclOneGpu)) {
  absl::PrintF("rank %d is on host %s\n", Rank(), Variable("NCCL_HOSTID"));
  Hold();
}
DIST_TEST(Leases, All, World::AllGpus()) {
  absl::PrintF("rank %d of %d is local rank %s\n", Rank(), WorldSize(),
               Variable("LOCAL_RANK"));
  Hold();
}
TEST_IF(Leases, Plainly, MinGpus(1)) { Hold(); }

// $TROUBLE says what goes wrong on rank 1, either in the case with the
// parameter 2 or during teardown.
class Reused : public testing::TestWithParam<int> {
 protected:
  static void SetUpTestSuite() {
    if (Rank() == 0) absl::PrintF("%d fresh ranks\n", WorldSize());
    if (Rank() == 1 && Variable("TROUBLE") == "set-up") SharedDir();
  }
  static void TearDownTestSuite() {
    std::ofstream(SharedDir() / "teardown") << 1;
    Sync();
    if (Rank() == 0) std::puts("torn down");
    EXPECT_NE(Variable("TROUBLE"), "teardown");
    if (Variable("TROUBLE") == "exit") std::atexit([] { _exit(3); });
  }
};
DIST_SUITE_P(Reused,
             World(2, 3).ReuseRanks().Timeout(absl::Seconds(
                 Variable("TROUBLE") == "hang" && GetParam() == 2 ? 0.2 : 60)));
INSTANTIATE_TEST_SUITE_P(, Reused, testing::Range(0, 5));

TEST_P(Reused, Case) {
  static const int first_number = std::rand();
  static int cases = 0;
  if (cases++ > 0) {
    EXPECT_EQ(std::rand(), first_number);
  }
  EXPECT_TRUE(std::filesystem::is_empty(SharedDir()));
  Sync();
  std::ofstream(SharedDir() / "file") << 1;
  RecordProperty(absl::StrFormat("case%d", GetParam()), cases);
  absl::PrintF("in case %d\n", GetParam());

  const std::string_view trouble = GetParam() == 2 ? Variable("TROUBLE") : "";
  if (trouble == "skip") GTEST_SKIP() << "all skip";
  if (trouble == "slow skip") {
    // Wait until the peer has been told to tear down.
    while (Rank() == 1 && !std::filesystem::exists(SharedDir() / "teardown"))
      absl::SleepFor(absl::Milliseconds(5));
    GTEST_SKIP();
  }
  if (Rank() != 1) return;
  EXPECT_NE(trouble, "failure");
  if (trouble == "crash") raise(SIGSEGV);
  if (trouble == "hang") pause();
  if (trouble == "lone skip") GTEST_SKIP();
}

DIST_TEST(Mixed, First, World(1).ReuseRanks()) { setenv("LEFT", "1", 1); }
DIST_TEST(Mixed, Skipped, World(1).ReuseRanks().RunIf(Standalone())) {}
DIST_TEST(Mixed, Same, World(1).ReuseRanks()) {
  EXPECT_EQ(Variable("LEFT"), "1");
}
DIST_TEST(Mixed, OtherVariables, World(1).ReuseRanks().Env("A", "1")) {
  EXPECT_EQ(Variable("LEFT"), "");
  setenv("LEFT", "1", 1);
}
DIST_TEST(Mixed, WithAFault,
          World(1).ReuseRanks().Env("A", "1").Inject(
              Fault::Delay(0, AtPoint("p"), absl::Milliseconds(1)))) {
  EXPECT_EQ(Variable("LEFT"), "");
  FaultPoint("p");
}

DIST_TEST(Hidden, Leak, World(1).ReuseRanks()) {
  if (fork() == 0) pause();
}
DIST_TEST(Hidden, ByACrash,
          World(1).ReuseRanks().FailsWith(FailureKind::kCrash)) {
  std::abort();
}

class SkippingEnvironment : public testing::Environment {
  void SetUp() override { GTEST_SKIP() << "no licence"; }
};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::Init(&argc, argv);
  if (lockstep::Variable("TROUBLE") == "environment")
    testing::AddGlobalTestEnvironment(new lockstep::SkippingEnvironment);
  lockstep::Machine machine = lockstep::ThisMachine();
  machine.gpu_note = "as described";
  machine.gpu_uuids.clear();
  for (const char letter : lockstep::Variable("GPUS"))
    machine.gpu_uuids.emplace_back(1, letter);
  machine.gpus = static_cast<int>(machine.gpu_uuids.size());
  const lockstep::ScopedMachine described(machine);
  return RUN_ALL_TESTS();
}
