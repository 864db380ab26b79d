#include "lockstep/harness/internal/supervisor/plain_set_up.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest-spi.h"
#include "lockstep/internal/stacks/exception_text.h"

namespace lockstep::internal::inline supervisor {
namespace {

using testing::TestPartResult;

// This is global, because GoogleTest's suite hooks take no argument.
PlainSetUp* instance = nullptr;

void RunCatching(absl::FunctionRef<void()> step) {
  try {
    step();
  } catch (...) {
    AddResult(TestPartResult::kFatalFailure, nullptr, -1,
              absl::StrCat("Set-up or teardown for the plain tests threw ",
                           DescribeCurrentException().ToString()));
  }
}

// Returns the failures and skips of `step`, of which GoogleTest learns nothing.
std::vector<TestPartResult> Capture(absl::FunctionRef<void()> step) {
  testing::TestPartResultArray captured;
  {
    const testing::ScopedFakeTestPartResultReporter reporter(
        testing::ScopedFakeTestPartResultReporter::INTERCEPT_ALL_THREADS,
        &captured);
    RunCatching(step);
  }
  std::vector<TestPartResult> results;
  for (int i = 0; i < captured.size(); ++i) {
    const TestPartResult& result = captured.GetTestPartResult(i);
    if (!result.passed()) results.push_back(result);
  }
  return results;
}

void Replay(const std::vector<TestPartResult>& results) {
  for (const TestPartResult& result : results) {
    AddResult(result.type(), result.file_name(), result.line_number(),
              result.message());
  }
}

const testing::TestSuite* CurrentSuite() {
  return testing::UnitTest::GetInstance()->current_test_suite();
}

}  // namespace

PlainSetUp::PlainSetUp(const std::set<const testing::TestInfo*>& not_plain)
    : environments_(std::exchange(Environments(), {})) {
  instance = this;
  for (testing::TestSuite* suite : AllSuites()) {
    const size_t guarded_before = makers_.size();
    for (testing::TestInfo* test : TestsOf(*suite)) {
      if (test->should_run() && !not_plain.contains(test)) Guard(*test);
    }
    hooks_[suite] = HooksOf(*suite);
    SetHooks(*suite, makers_.size() > guarded_before
                         ? SuiteHooks{SetUpSuite, TearDownSuite}
                         : SuiteHooks{});
  }
  if (!makers_.empty()) Environments().push_back(this);
}

PlainSetUp::~PlainSetUp() {
  Environments() = environments_;
  for (testing::TestSuite* suite : AllSuites()) SetHooks(*suite, hooks_[suite]);
  for (const auto& [test, maker] : makers_) SetMaker(*test, maker);
  instance = nullptr;
}

void PlainSetUp::Guard(testing::TestInfo& test) {
  const FixtureMaker& maker = makers_[&test] = MakerOf(test);
  SetMaker(test, [this, &maker] {
    if (environment_blockers_.empty() && suite_blockers_.empty()) {
      return maker();
    }
    Replay(environment_blockers_);
    Replay(suite_blockers_);
    return NewIdleFixture();
  });
}

void PlainSetUp::SetUp() {
  environment_blockers_ = Capture([&] {
    for (testing::Environment* environment : environments_) {
      RunCatching([&] { environment->SetUp(); });
    }
  });
  // Nonfatal failures fail the run, but let the tests go on.
  if (std::ranges::all_of(environment_blockers_,
                          &TestPartResult::nonfatally_failed)) {
    Replay(std::exchange(environment_blockers_, {}));
  }
}

void PlainSetUp::TearDown() {
  for (testing::Environment* environment : std::views::reverse(environments_)) {
    RunCatching([&] { environment->TearDown(); });
  }
}

void PlainSetUp::SetUpSuite() {
  const auto set_up = instance->hooks_[CurrentSuite()].set_up;
  if (set_up != nullptr && instance->environment_blockers_.empty()) {
    instance->suite_blockers_ = Capture(set_up);
  }
}

void PlainSetUp::TearDownSuite() {
  instance->suite_blockers_.clear();
  const auto tear_down = instance->hooks_[CurrentSuite()].tear_down;
  if (tear_down != nullptr && instance->environment_blockers_.empty()) {
    tear_down();
  }
}

}  // namespace lockstep::internal::inline supervisor
