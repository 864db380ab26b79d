// Hooks Lockstep into a GoogleTest program.

#include "lockstep/harness/init.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/cluster/cluster.h"
#include "lockstep/harness/internal/common/flags.h"
#include "lockstep/harness/internal/common/spawn.h"
#include "lockstep/harness/internal/gtest/death_tests.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/gtest/usage.h"
#include "lockstep/harness/internal/plan/cases.h"
#include "lockstep/harness/internal/plan/declaration.h"
#include "lockstep/harness/internal/plan/plan.h"
#include "lockstep/harness/internal/rank/launched_workers.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/harness/internal/rank/rank_main.h"
#include "lockstep/harness/internal/supervisor/derived_fixtures.h"
#include "lockstep/harness/internal/supervisor/processes/interruption.h"
#include "lockstep/harness/internal/supervisor/test_session.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/process/self_exec.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal::inline harness {
namespace {

[[noreturn]] void ExitWithError(std::string_view message) {
  std::fputs(absl::StrCat("[lockstep] error: ", message, "\n").c_str(), stderr);
  std::exit(EXIT_FAILURE);
}

bool AsksForHelp(std::string_view argument) {
  return argument == "--help" || argument == "-h" || argument == "-?";
}

absl::Duration BazelKillTime(const Flags& flags) {
  int seconds = 0;
  // `bazel run` also sets TEST_TIMEOUT, but does not kill the program, which
  // may be in a debugger.
  if (flags.timeout == absl::InfiniteDuration() ||
      !absl::SimpleAtoi(absl::NullSafeStringView(std::getenv("TEST_TIMEOUT")),
                        &seconds) ||
      seconds <= 0) {
    return absl::InfiniteDuration();
  }
  return Uptime() - ProcessAge() + absl::Seconds(seconds);
}

// The state of Lockstep in one test program. Init() parses the flags and
// expands the declared tests into cases. A GoogleTest listener then calls
// Start() as RUN_ALL_TESTS() begins: a spawned rank runs its test from there,
// and any other process starts the TestSession that supervises the tests.
class Program {
 public:
  // The instance is never destroyed, because a forked rank, or a test that
  // calls exit(), must not shut down the fork server.
  static Program& Get() {
    static auto* const program = new Program;
    return *program;
  }

  Plan& plan() { return plan_; }

  void Init(int* argc, char** argv) {
    if (std::exchange(initialised_, true)) return;
    OpenClosedStandardStreams();
    ServeLauncher(*argc, argv);
    if (std::optional<Channel> channel = TakeSpawnChannel()) {
      BecomeRank(*std::move(channel), /*forked=*/false);
    }
    std::error_code ignored;
    invocation_ = {.arguments = {argv, argv + *argc},
                   .directory = std::filesystem::current_path(ignored)};

    std::vector<char*> arguments(argv, argv + *argc);
    const absl::StatusOr<Flags> flags =
        ParseFlags(arguments, ProcessVariables());
    if (!flags.ok()) ExitWithError(Printable(flags.status().message()));
    flags_ = *flags;
    CheckLaunches(flags_.check);
    invocation_.kill_time = BazelKillTime(flags_);
    if (!flags_.cluster_dir.empty())
      flags_.cluster_dir = invocation_.directory / flags_.cluster_dir;
    KnownFacts().standalone = flags_.standalone;
    if (std::cmp_less(arguments.size(), *argc)) {
      *std::ranges::copy(arguments, argv).out = nullptr;
      *argc = static_cast<int>(arguments.size());
    }

    testing::InitGoogleMock(argc, argv);
    RefuseDeathTestOfARank();
    if (*argc > 1) invocation_.own_arguments = {argv + 1, argv + *argc};
    if (std::ranges::any_of(arguments, AsksForHelp)) {
      std::fputs(("\n" + FlagHelp()).c_str(), stdout);
    } else if (HasPrintedUsage()) {
      std::fflush(stdout);
      ExitWithError(Printable(absl::StrCat(
          "GoogleTest cannot read one of its flags, and so would run no test. "
          "Look for a typo in any --gtest_flagfile, and in these arguments: ",
          absl::StrJoin(invocation_.own_arguments, " "))));
    }
    // Expand the cases now, because GoogleTest filters, lists and shards tests
    // by name before it sends any event.
    plan_.ReplaceBackends(flags_.backend);
    plan_.TakeNewTests(/*may_rename=*/true);
    GTEST_FLAG_SET(filter,
                   FilterForCases(GTEST_FLAG_GET(filter), plan_.split_tests()));
  }

 private:
  // This is registered before main(), so that it can also detect a main() that
  // does not call Init().
  class Listener : public testing::EmptyTestEventListener {
    void OnTestProgramStart(const testing::UnitTest& /*unit*/) override {
      Get().Start();
    }
    void OnTestIterationStart(const testing::UnitTest& /*unit*/,
                              int /*iteration*/) override {
      NoteTestStart(nullptr);
    }
    void OnTestStart(const testing::TestInfo& test) override {
      NoteTestStart(&test);
      Get().session_.OnTestStart(test);
    }
    void OnTestEnd(const testing::TestInfo& test) override {
      Get().session_.OnTestEnd(test);
    }
    void OnEnvironmentsTearDownStart(
        const testing::UnitTest& /*unit*/) override {
      Get().session_.OnTestsEnd();
    }
    void OnTestProgramEnd(const testing::UnitTest& /*unit*/) override {
      Get().session_.End();
    }
  };

  Program() {
    testing::UnitTest::GetInstance()->listeners().Append(new Listener);
  }

  void Start() {
    if (!initialised_) {
      ExitWithError(
          "main() did not call lockstep::Init(&argc, argv). Call it in place "
          "of testing::InitGoogleTest(), or drop your main() and gtest_main: "
          "dist_cc_test brings one");
    }
    plan_.TakeNewTests(/*may_rename=*/false);
    if (RankLinkIsOpen()) RunRank(plan_);
    if (const absl::Status status = plan_.CheckAllUsed(); !status.ok()) {
      ExitWithError(status.message());
    }
    if (testing::UnitTest::GetInstance()->total_test_count() == 0) {
      ExitWithError(
          "this program has no tests. An #if may have left them out, or the "
          "linker may have dropped the library that has them. Give such a "
          "library alwayslink = True, or WHOLE_ARCHIVE in CMake");
    }
    RefuseDerivedFixtures(plan_);
    if (const absl::Status status = session_.Begin(); !status.ok()) {
      ExitWithError(Printable(status.message()));
    }
    // The status that main() returns is known only in an exit handler.
    if (flags_.cluster) on_exit(OnExit, nullptr);
  }

  static void OnExit(int status, void* /*unused*/) {
    if (getpid() == Get().pid_) Get().session_.TellNodesToExit(status);
  }

  pid_t pid_ = getpid();
  Plan plan_;
  bool initialised_ = false;
  Flags flags_;
  Invocation invocation_;
  TestSession session_{plan_, flags_, invocation_};
};

}  // namespace
}  // namespace lockstep::internal::inline harness

bool lockstep::internal::plan::Declare(const Declaration& declaration) {
  Program::Get().plan().Add(declaration);
  return true;
}

void lockstep::Init(int* argc, char** argv) {
  internal::Program::Get().Init(argc, argv);
}
