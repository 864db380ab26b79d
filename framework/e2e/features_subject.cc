// Tests that make ordinary use of GoogleTest's features, with a main() of their
// own. They do not use LibTorch.

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>

#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/lockstep.h"

namespace {

using lockstep::Rank;
using lockstep::World;

bool IsSet(const char* variable) { return std::getenv(variable) != nullptr; }

// Adds "<who> <event>" to the file $JOURNAL.
void Note(const std::string& event) {
  if (!IsSet("JOURNAL")) return;
  const std::string who =
      lockstep::InRank() ? "rank" + std::to_string(Rank()) : "supervisor";
  std::ofstream(std::getenv("JOURNAL"), std::ios::app)
      << who + " " + event + "\n";
}

class NotingEnvironment : public testing::Environment {
  void SetUp() override {
    Note("environment up");
    // Much c10d code skips like this.
    if (IsSet("NEED_RANK") && !IsSet("RANK")) GTEST_SKIP() << "no RANK";
    ASSERT_FALSE(IsSet("BREAK_ENVIRONMENT")) << "broken environment";
  }
  void TearDown() override { Note("environment down"); }
};

// Looks for leaks and makes an ASSERT throw, as in GoogleTest's documentation.
int unreturned = 0;

class Checker : public testing::EmptyTestEventListener {
  void OnTestProgramStart(const testing::UnitTest& /*unit*/) override {
    Note("program start");
  }
  void OnTestSuiteStart(const testing::TestSuite& /*suite*/) override {
    Note("suite start");
  }
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    Note("listener start");
  }
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.fatally_failed()) throw testing::AssertionException(result);
  }
  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    EXPECT_EQ(unreturned, 0);
    Note("listener end");
  }
};

DIST_TEST(Listened, Leaks, World(2)) { unreturned = Rank(); }

DIST_TEST(Listened, AddsItsOwn, World(1)) {
  testing::UnitTest::GetInstance()->listeners().Append(new Checker);
  unreturned = 1;
}

DIST_TEST(Listened, FailsInAHelper, World(1)) {
  [] { FAIL(); }();
  Note("went on");
}

DIST_TEST(Listened, Throws, World(1)) { throw std::runtime_error("thrown"); }

// Stands in for LibTorch on a GPU whose kernel failed after the test launched
// it.
class FailingDevice : public lockstep::internal::Adapter {
  void Enter(const lockstep::internal::Assignment& /*assignment*/) override {}
  void Publish(const lockstep::Cluster& /*cluster*/, const std::string& /*key*/,
               const std::string& /*value*/) override {}
  std::string LookUp(const lockstep::Cluster& /*cluster*/,
                     const std::string& /*key*/) override {
    return "";
  }
  void KeepGroups() override {}
  void Renew(const lockstep::internal::Assignment& /*assignment*/) override {}
  void BeforeWait() override {}
  bool DrewUnseeded() override { return false; }
  void AwaitDevice() override { throw std::runtime_error("illegal access"); }
  void Leave(bool /*orderly*/) override {}
};

class Mixed : public testing::Test {
 public:
  static void SetUpTestSuite() {
    Note("suite up");
    if (IsSet("SUITE_ASKS_FOR_RANK")) Rank();
  }
  static void TearDownTestSuite() { Note("suite down"); }

 protected:
  Mixed() { Note("built"); }
  ~Mixed() override { Note("destroyed"); }
  void SetUp() override { Note("up"); }
  void TearDown() override { Note("down"); }
};

DIST_TEST_F(Mixed, Distributed, World(1)) { Note("body"); }
TEST_F(Mixed, Plain) { Note("body"); }

DIST_TEST(Sizes, Several, World(2, 3)) {
  Note("of " + std::to_string(lockstep::WorldSize()));
}

DIST_TEST(Sizes, DISABLED_Off, World(2)) { Note("enabled"); }

DIST_TEST(Dealt, A, World(1, 2)) {}
DIST_TEST(Dealt, B, World(1, 2)) {}
DIST_TEST(Dealt, DISABLED_C, World(1, 2)) {}
TEST(Dealt, Plain) {}
DIST_TEST(Dealt, D, World(1, 2)) {}
DIST_TEST(Dealt, E, World(1, 2)) {}

DIST_TEST(Properties, Recorded, World(2)) {
  RecordProperty("same", "<&>");
  RecordProperty("own", Rank() * 10);
  RecordProperty("seed", lockstep::Seed());
  RecordProperty("random", testing::UnitTest::GetInstance()->random_seed());
}

DIST_TEST(Order, First, World(2)) { EXPECT_FALSE(IsSet("FAIL_FIRST")); }
DIST_TEST(Order, Second, World(2)) { Note("second"); }

DIST_TEST(Inherited, Variables, World(2)) {
  for (const char* name :
       {"SLURM_NTASKS", "SLURM_PROCID", "OMPI_COMM_WORLD_SIZE", "PMI_RANK",
        "TORCHELASTIC_USE_AGENT_STORE", "GROUP_RANK", "TEST_TOTAL_SHARDS",
        "GTEST_SHARD_INDEX", "XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE"}) {
    EXPECT_FALSE(IsSet(name)) << name;
  }
  EXPECT_EQ(std::getenv("RANK"), std::to_string(Rank()));
  EXPECT_STREQ(std::getenv("WORLD_SIZE"), "2");
  EXPECT_STREQ(std::getenv("MASTER_ADDR"), "127.0.0.1");
  EXPECT_STREQ(std::getenv("HARMLESS"), "kept");
}

// Only the supervisor's end may remove Bazel's file.
TEST(Inherited, PrematureExitFile) {
  EXPECT_EQ(access(std::getenv("TEST_PREMATURE_EXIT_FILE"), F_OK), 0);
}

DIST_TEST(Paths, ShortEnoughForASocket, World(1)) {
  EXPECT_LE(lockstep::SharedDir().native().size(), 77);
}

const pid_t kLoadedBy = getpid();

DIST_TEST(Start, Default, World(1)) {
  Note(kLoadedBy == getpid() ? "spawned" : "forked");
}

DIST_TEST(Scheduling, Policy, World(1)) {
  std::thread([] { Note(std::to_string(sched_getscheduler(0))); }).join();
}

TEST(Scheduling, PlainPolicy) { Note(std::to_string(sched_getscheduler(0))); }

bool Counted() {
  Note("predicate");
  return true;
}

DIST_TEST(Needs, Gpus,
          World(1, 2).NoGroup().Backends(lockstep::Backend::kNccl)) {}

DIST_TEST(Needs, AllGpus, World::AllGpus(2).NoGroup()) {
  Note("of " + std::to_string(lockstep::WorldSize()));
}

DIST_TEST(Needs, Much,
          World(2).RunIf(lockstep::MinGpus(2),
                         lockstep::SkipOn(lockstep::Platform::kWindows),
                         lockstep::Standalone())) {}

DIST_TEST(Needs, Predicate,
          World(2, 3).RunIf(lockstep::Predicate("counting", Counted))) {}

DIST_TEST(Needs, Standalone, World(1).RunIf(lockstep::Standalone())) {}

TEST_IF_F(Mixed, Conditional, lockstep::MinGpus(1)) { Note("body"); }

}  // namespace

int main(int argc, char** argv) {
  lockstep::Init(&argc, argv);
  for (int i = 1; i < argc; ++i) std::printf("own argument: %s\n", argv[i]);
  testing::AddGlobalTestEnvironment(new NotingEnvironment);
  if (IsSet("LISTEN")) {
    testing::UnitTest::GetInstance()->listeners().Append(new Checker);
  }
  FailingDevice device;
  if (IsSet("FAIL_DEVICE")) lockstep::internal::linked_adapter = &device;
  EXPECT_FALSE(IsSet("FAIL_MAIN") && IsSet("RANK")) << "from main()";
  if (IsSet("NOTE_FORKS")) pthread_atfork([] { Note("fork"); }, {}, {});
  if (IsSet("POLICY") && !IsSet("RANK")) {
    const sched_param none = {};
    EXPECT_EQ(sched_setscheduler(0, std::stoi(std::getenv("POLICY")), &none),
              0);
  }
  if (IsSet("START_THREAD")) std::thread(pause).detach();

  lockstep::Machine machine = lockstep::ThisMachine();
  machine.gpus = IsSet("GPUS") ? std::stoi(std::getenv("GPUS")) : 0;
  machine.gpu_note = "";
  if (IsSet("WINDOWS")) machine.platform = lockstep::Platform::kWindows;
  const lockstep::ScopedMachine described(machine);
  return RUN_ALL_TESTS();
}
