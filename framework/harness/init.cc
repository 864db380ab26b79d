// Hooks Lockstep into a GoogleTest program.

#include "lockstep/harness/init.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/harness/cases.h"
#include "lockstep/harness/death_tests.h"
#include "lockstep/harness/declaration.h"
#include "lockstep/harness/flags.h"
#include "lockstep/harness/gtest_internals.h"
#include "lockstep/harness/interruption.h"
#include "lockstep/harness/launched_workers.h"
#include "lockstep/harness/plain_set_up.h"
#include "lockstep/harness/plan.h"
#include "lockstep/harness/rank_link.h"
#include "lockstep/harness/rank_main.h"
#include "lockstep/harness/spawn.h"
#include "lockstep/harness/supervisor.h"
#include "lockstep/process/text.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal {
namespace {

[[noreturn]] void Refuse(std::string_view message) {
  std::fputs(absl::StrCat("[lockstep] error: ", message, "\n").c_str(), stderr);
  std::exit(EXIT_FAILURE);
}

bool AsksForHelp(std::string_view argument) {
  return argument == "--help" || argument == "-h" || argument == "-?";
}

class Program {
 public:
  // Never destroyed: a forked rank, or a test that calls exit(), must not end
  // the fork server.
  static Program& Get() {
    static auto* const program = new Program;
    return *program;
  }

  Plan& plan() { return plan_; }

  void Init(int* argc, char** argv) {
    if (std::exchange(initialised_, true)) return;
    ServeLauncher(*argc, argv);
    if (std::optional<Channel> channel = TakeSpawnChannel()) {
      BecomeRank(*std::move(channel), /*forked=*/false);
    }
    std::error_code ignored;
    invocation_ = {.arguments = {argv, argv + *argc},
                   .directory = std::filesystem::current_path(ignored)};

    std::vector<char*> arguments(argv, argv + *argc);
    const absl::StatusOr<Flags> flags = ParseFlags(arguments, std::getenv);
    if (!flags.ok()) Refuse(flags.status().message());
    flags_ = *flags;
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
    }
    // GoogleTest filters, lists and shards by name before any event.
    plan_.TakeNewTests(/*may_rename=*/true);
    GTEST_FLAG_SET(filter,
                   FilterForCases(GTEST_FLAG_GET(filter), plan_.split_tests()));
  }

 private:
  // Added before main(), so that it also notices a main() without Init().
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
    }
    void OnTestProgramEnd(const testing::UnitTest& /*unit*/) override {
      Get().plain_set_up_.reset();
      Get().supervisor_.reset();
    }
  };

  Program() {
    testing::UnitTest::GetInstance()->listeners().Append(new Listener);
  }

  void Start() {
    if (!initialised_) {
      Refuse(
          "main() did not call lockstep::Init(&argc, argv). Call it in place "
          "of testing::InitGoogleTest(), or drop your main() and gtest_main: "
          "dist_cc_test brings one");
    }
    plan_.TakeNewTests(/*may_rename=*/false);
    if (RankLinkIsOpen()) RunRank(plan_);
    if (const absl::Status status = plan_.CheckAllUsed(); !status.ok()) {
      Refuse(status.message());
    }

    std::optional<Machine> machine;
    std::set<const testing::TestInfo*> replaced;
    bool any_ranks = false;
    for (const auto& [name, test_case] : plan_.cases()) {
      if (!test_case.test->should_run()) continue;
      if (!machine) machine = ThisMachine();
      std::function<void()> action =
          Decide(name, test_case, *machine, any_ranks);
      if (!action) continue;
      replaced.insert(test_case.test);
      SetAction(*test_case.test, std::move(action));
    }
    const bool any_plain = std::cmp_less(
        replaced.size(), testing::UnitTest::GetInstance()->test_to_run_count());
    // First, as forked ranks need the environments that the next line hides.
    if (any_ranks) {
      supervisor_.emplace(plan_, flags_, invocation_, any_plain);
      // Leaves one for GoogleTest, which aborts if it cannot open its XML file.
      const Fd spare(open("/dev/null", O_RDONLY | O_CLOEXEC));
      WatchForInterruption();
    }
    if (!replaced.empty()) plain_set_up_.emplace(replaced);
  }

  // Returns what is done in place of the test, or nothing if it runs as it is.
  std::function<void()> Decide(const std::string& name, const Case& test_case,
                               const Machine& machine, bool& any_ranks) {
    const testing::TestInfo& test = *test_case.test;
    const absl::StatusOr<std::vector<std::string>> unmet =
        UnmetBy(machine, test_case);
    if (!unmet.ok()) {
      return [&test, status = unmet.status()] {
        ReportError(test, status.message());
      };
    }
    if (!unmet->empty()) {
      return [&test, reasons = Printable(absl::StrJoin(*unmet, "; "))] {
        AddResult(testing::TestPartResult::kSkip, test.file(), test.line(),
                  reasons);
      };
    }
    if (test_case.world == nullptr) return nullptr;
    any_ranks = true;
    const int size = test_case.world->options.all_gpus
                         ? std::min(machine.gpus, kMaxWorldSize)
                         : test_case.shape.size;
    return [this, &name, size] { Supervise(name, size); };
  }

  void Supervise(const std::string& name, int world_size) {
    if (const DeferInterruption defer; supervisor_)
      supervisor_->Run(name, world_size);
    if (!Interrupted()) return;
    supervisor_.reset();
    EndInterruptedRun();
  }

  Plan plan_;
  bool initialised_ = false;
  Flags flags_;
  Invocation invocation_;
  std::optional<Supervisor> supervisor_;
  std::optional<PlainSetUp> plain_set_up_;
};

}  // namespace

bool Declare(const Declaration& declaration) {
  Program::Get().plan().Add(declaration);
  return true;
}

}  // namespace lockstep::internal

void lockstep::Init(int* argc, char** argv) {
  internal::Program::Get().Init(argc, argv);
}
