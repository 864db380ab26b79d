#include "lockstep/harness/internal/rank/rank_main.h"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <ranges>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "lockstep/check/internal/rank/finish.h"
#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/harness/internal/gtest/death_tests.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/rank/debugger.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/harness/internal/rank/rank_shared_memory.h"
#include "lockstep/harness/internal/rank/rank_step.h"
#include "lockstep/harness/internal/rank/runtime_hooks.h"
#include "lockstep/internal/process/test_bridge.h"
#include "lockstep/internal/stacks/sanitizer_hooks.h"

namespace lockstep::internal::inline rank {
namespace {

using testing::Test;
using Listener = testing::TestEventListener;

bool MayGoOn() { return !Test::HasFatalFailure() && !Test::IsSkipped(); }

// Calls the user's listeners. To them, a rank looks like a run of the program
// with one test.
template <typename... Parameters, typename... Arguments>
void Notify(StepKind step_kind, std::string_view event,
            void (Listener::*method)(Parameters...),
            const Arguments&... arguments) {
  std::vector<Listener*> listeners = UsersListeners();
  if (step_kind == StepKind::kTeardown) std::ranges::reverse(listeners);
  for (Listener* listener : listeners) {
    if (std::ranges::count(Listeners(), listener) == 0) continue;
    RunStep(step_kind, absl::StrCat("a listener's ", event, "()"),
            [&] { (listener->*method)(arguments...); });
  }
}

#define LOCKSTEP_NOTIFY_(step_kind, event, ...) \
  Notify(StepKind::step_kind, #event, &Listener::event, __VA_ARGS__)

const Assignment& Own() { return AssignmentFor("RunRank()"); }

const Case& AssignedCase(const Plan& plan) {
  if (const Case* test_case = plan.Find(Own().test)) return *test_case;
  std::cerr << "lockstep: there is no test " << Own().test
            << " in this rank. With spawn, every run of the program must "
               "define the same tests.\n";
  std::exit(EXIT_FAILURE);
}

void BeginCase(std::string_view step,
               void (Adapter::*prepare)(const Assignment&)) {
  RunStep(StepKind::kStartUp, step, [&] {
    std::srand(static_cast<unsigned>(Own().seed));
    if (linked_adapter != nullptr) (linked_adapter->*prepare)(Own());
    PassStartBarrier();
    ActiveInjector()->Pass(MomentKind::kStart);
  });
}

void SettleCalls() {
  FinishCalls([] {
    RunStep(StepKind::kTeardown, "waiting for the futures of its calls",
            AwaitFutures);
  });
  if (linked_adapter != nullptr && UsesGpus(Own().backend) &&
      !Test::HasFailure()) {
    RunStep(StepKind::kTeardown, "waiting for the GPU",
            [] { linked_adapter->AwaitDevice(); });
  }
}

// Returns whether the supervisor has given the rank another case.
bool AwaitNextCase(const Plan& plan, bool set_up_used_case_state) {
  bool reused = false;
  RunStep(StepKind::kTeardown, "waiting for the other ranks", [&] {
    reused = FinishCase({Test::HasFailure(), set_up_used_case_state});
    // This is within the step, whose end sends the current test's properties.
    if (reused) SetCurrentTest(*AssignedCase(plan).test);
  });
  return reused;
}

[[noreturn]] void FinishAndExit() {
  bool orderly = false;
  RunStep(StepKind::kTeardown, "waiting for the other ranks",
          [&] { orderly = FinishRank({Test::HasFailure()}); });
  RunStep(StepKind::kTeardown, "exiting", [&] {
    if (linked_adapter != nullptr) linked_adapter->Leave(orderly);
    std::exit(EXIT_SUCCESS);
  });
  std::exit(EXIT_FAILURE);
}

// The next four functions keep GoogleTest's rules for what is still run after
// a failure or a skip.

void RunFixture(const FixtureMaker& maker) {
  Test* fixture = nullptr;
  RunStep(StepKind::kStartUp, "the fixture's constructor",
          [&] { fixture = maker(); });
  if (MayGoOn()) {
    RunStep(StepKind::kStartUp, "SetUp()", [&] { CallSetUp(*fixture); });
    if (MayGoOn())
      RunStep(StepKind::kBody, "", [&] { CallTestBody(*fixture); });
    RunStep(StepKind::kTeardown, "TearDown()", [&] { CallTearDown(*fixture); });
  }
  RunStep(StepKind::kTeardown, "the fixture's destructor",
          [&] { delete fixture; });
}

// Runs the assigned case, and every further case for which the rank is reused.
void RunCases(const Plan& plan) {
  const bool set_up_used_case_state = CaseStateWasUsed();
  if (linked_adapter != nullptr) linked_adapter->KeepGroups();
  do {
    const Case& test_case = AssignedCase(plan);
    LOCKSTEP_NOTIFY_(kStartUp, OnTestStart, *test_case.test);
    RunFixture(test_case.make_fixture);
    LOCKSTEP_NOTIFY_(kTeardown, OnTestEnd, *test_case.test);
    if (!Own().may_be_reused) return;
    SettleCalls();
    if (!AwaitNextCase(plan, set_up_used_case_state)) return;
    BeginCase("taking up the next case", &Adapter::Renew);
  } while (MayGoOn());
}

void RunSuite(const Plan& plan, const Case& test_case) {
  const SuiteHooks& hooks = test_case.hooks;
  LOCKSTEP_NOTIFY_(kStartUp, OnTestSuiteStart, *test_case.suite);
  // NOLINTNEXTLINE(google-upgrade-googletest-case): older listeners have it.
  LOCKSTEP_NOTIFY_(kStartUp, OnTestCaseStart, *test_case.suite);
  const bool failed_before = Test::HasFailure();
  if (hooks.set_up != nullptr) {
    RunStep(StepKind::kStartUp, "SetUpTestSuite()", hooks.set_up);
  }
  if (MayGoOn() && Test::HasFailure() == failed_before) RunCases(plan);
  if (hooks.tear_down != nullptr) {
    RunStep(StepKind::kTeardown, "TearDownTestSuite()", hooks.tear_down);
  }
  LOCKSTEP_NOTIFY_(kTeardown, OnTestSuiteEnd, *test_case.suite);
  // NOLINTNEXTLINE(google-upgrade-googletest-case): older listeners have it.
  LOCKSTEP_NOTIFY_(kTeardown, OnTestCaseEnd, *test_case.suite);
}

void RunInEnvironments(const Plan& plan, const Case& test_case) {
  const testing::UnitTest& unit = *testing::UnitTest::GetInstance();
  LOCKSTEP_NOTIFY_(kStartUp, OnTestProgramStart, unit);
  LOCKSTEP_NOTIFY_(kStartUp, OnTestIterationStart, unit, 0);
  LOCKSTEP_NOTIFY_(kStartUp, OnEnvironmentsSetUpStart, unit);
  const std::vector<testing::Environment*> environments = Environments();
  for (testing::Environment* environment : environments) {
    RunStep(StepKind::kStartUp, "an environment's SetUp()",
            [&] { environment->SetUp(); });
  }
  LOCKSTEP_NOTIFY_(kStartUp, OnEnvironmentsSetUpEnd, unit);
  if (MayGoOn()) RunSuite(plan, test_case);
  LOCKSTEP_NOTIFY_(kTeardown, OnEnvironmentsTearDownStart, unit);
  for (testing::Environment* environment : std::views::reverse(environments)) {
    RunStep(StepKind::kTeardown, "an environment's TearDown()",
            [&] { environment->TearDown(); });
  }
  LOCKSTEP_NOTIFY_(kTeardown, OnEnvironmentsTearDownEnd, unit);
  LOCKSTEP_NOTIFY_(kTeardown, OnTestIterationEnd, unit, 0);
  LOCKSTEP_NOTIFY_(kTeardown, OnTestProgramEnd, unit);
}

// When ranks are meant to die, Gloo's write to a dead peer could kill a
// survivor with SIGPIPE. We install a handler because, unlike SIG_IGN, it is
// not inherited by the programs that the rank starts.
void SurviveBrokenPipes() {
  struct sigaction action;
  if (sigaction(SIGPIPE, nullptr, &action) == 0 && action.sa_handler == SIG_DFL)
    std::signal(SIGPIPE, [](int /*signal*/) {});
}

[[noreturn]] void RunToExit(const Plan& plan, const Case& test_case) {
  if (RanksMayBeLost()) SurviveBrokenPipes();
  BeginCase("connecting the ranks", &Adapter::Enter);
  if (MayGoOn()) RunInEnvironments(plan, test_case);
  SettleCalls();
  if (!Test::HasFailure() && CanCheckForMemoryLeaks()) {
    RunStep(StepKind::kTeardown, "looking for leaked memory",
            CheckForMemoryLeaks);
  }
  FinishAndExit();
}

}  // namespace

void BecomeRank(Channel channel, bool forked) {
  // Output is unbuffered, so that none is lost if the rank dies.
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  std::cout << std::unitbuf;
  LinkRuntimeHooks();
  OpenRankLink(std::move(channel), forked);
  BeforeDeathBySanitizer(ReportSanitizerFindings);
  MarkChildrenOfThisRank();
  GuardedDir() = AssignmentFor("BecomeRank()").dir;
  NoteSharedMemoryIn(GuardedDir().parent_path());
  if (const Assignment& own = AssignmentFor("BecomeRank()"); own.await_debugger)
    AwaitDebugger(own.rank);
}

void RunRank(const Plan& plan) noexcept {
  const Case& test_case = AssignedCase(plan);

  // Only the supervisor acts on these flags.
  GTEST_FLAG_SET(break_on_failure, false);
  GTEST_FLAG_SET(throw_on_failure, false);

  RunAsTest(*test_case.suite, *test_case.test, [&] {
    ForwardResults();
    RunToExit(plan, test_case);
  });
}

}  // namespace lockstep::internal::inline rank
