#include "lockstep/harness/internal/rank/rank_step.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>

#include "gtest/gtest.h"
#include "lockstep/check/internal/common/journal.h"
#include "lockstep/harness/internal/gtest/death_tests.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/stacks/exception_text.h"
#include "lockstep/internal/stacks/raw_stack.h"

namespace lockstep::internal::inline rank {
namespace {

// For file names, type names and keys.
constexpr size_t kMaxNameBytes = 4096;

// Set while this thread adds a failure of which the supervisor knows already.
thread_local bool already_told = false;

class ResultForwarder : public testing::EmptyTestEventListener {
 public:
  void OnTestPartResult(const testing::TestPartResult& result) override {
    // A skip in a process that the rank forked is not the rank's.
    if (result.passed() || already_told ||
        (result.skipped() && !IsTheRankItself())) {
      return;
    }
    TellOfUnseededDraws();
    const char* file = result.file_name();
    Tell(result.skipped()          ? kSkip
         : result.fatally_failed() ? kFatalFailure
                                   : kNonFatalFailure,
         result.line_number(),
         {CutMiddle(file != nullptr ? file : "", kMaxNameBytes),
          CutMiddle(result.message(), kMaxTextBytes)});
  }
};

void TellOfThrow(const ExceptionText& exception) {
  const auto stack = std::make_unique<RawStack>();
  stack->Capture();
  TellOfUnseededDraws();
  Tell(kException, 0,
       {"", CutMiddle(exception.message, kMaxTextBytes),
        CutMiddle(exception.type, kMaxNameBytes), stack->text()});
}

// So that HasFatalFailure() is true from here on, as in a plain test.
void AddFailureToldOf(const std::string& message) {
  already_told = true;
  RunWatched(
      [&] {
        AddResult(testing::TestPartResult::kFatalFailure, nullptr, -1, message);
      },
      [](const ExceptionText& /*from_a_listener*/) {});
  already_told = false;
}

// GoogleTest has no event for a property.
void TellProperties() {
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (int i = 0; i < result.test_property_count(); ++i) {
    const testing::TestProperty& property = result.GetTestProperty(i);
    Tell(kProperty, 0,
         {CutMiddle(property.key(), kMaxNameBytes),
          CutMiddle(property.value(), kMaxTextBytes)});
  }
}

}  // namespace

void ForwardResults() {
  auto* const forwarder = new ResultForwarder;
  // First, as a user's listener may throw.
  Listeners().insert(Listeners().begin(), forwarder);
  // Those of main() and of static initialisers.
  const testing::TestResult& earlier =
      testing::UnitTest::GetInstance()->ad_hoc_test_result();
  for (int i = 0; i < earlier.total_part_count(); ++i) {
    const testing::TestPartResult& result = earlier.GetTestPartResult(i);
    if (result.failed()) forwarder->OnTestPartResult(result);
  }
}

void RunStep(Phase phase, std::string_view name,
             absl::FunctionRef<void()> step) {
  PreferFastDeathTests();
  Tell(kStep, static_cast<int>(phase), {name});
  const JournalSpan span(JournalEntry::kStep,
                         phase == Phase::kBody ? "the test body" : name);
  std::optional<std::string> thrown;
  RunWatched(step, [&](const ExceptionText& exception) {
    // By this a listener ends a test whose failure has been reported.
    if (exception.type == "testing::AssertionException" &&
        testing::Test::HasFailure()) {
      return;
    }
    TellOfThrow(exception);
    thrown = exception.message;
  });
  if (thrown) AddFailureToldOf(*thrown);
  TellSanitizerReport();

  if (!IsTheRankItself()) {
    // The step forked, and this is the child. It must not speak for the rank.
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);
  }
  TellProperties();
}

}  // namespace lockstep::internal::inline rank
