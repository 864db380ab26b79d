#include "lockstep/harness/internal/rank/rank_step.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "gtest/gtest.h"
#include "lockstep/check/internal/common/journal.h"
#include "lockstep/harness/internal/gtest/death_tests.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/rank/finding_message.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/stacks/exception_text.h"

namespace lockstep::internal::inline rank {
namespace {

// Is set while this thread adds a failure that the supervisor already knows of.
thread_local bool already_reported = false;

class ResultForwarder : public testing::EmptyTestEventListener {
 public:
  void OnTestPartResult(const testing::TestPartResult& result) override {
    // A skip in a process that the rank forked is not the rank's.
    if (result.passed() || already_reported ||
        (result.skipped() && !IsTheRankItself())) {
      return;
    }
    ReportUnseededDraws();
    const std::string file =
        CutMiddle(absl::NullSafeStringView(result.file_name()), kMaxNameBytes);
    if (result.skipped()) {
      SendToSupervisor(
          to_supervisor::Skipped{file, result.line_number(),
                                 CutMiddle(result.message(), kMaxTextBytes)});
    } else {
      SendToSupervisor(to_supervisor::AssertionFailed{
          file, result.line_number(), FindingFor(result.message()),
          result.fatally_failed()});
    }
  }
};

// Makes HasFatalFailure() true after an exception, as it is in a plain test.
void AddReportedFailure(const std::string& message) {
  already_reported = true;
  RunWatched(
      [&] {
        AddResult(testing::TestPartResult::kFatalFailure, nullptr, -1, message);
      },
      [](const ExceptionText& /*from_a_listener*/) {});
  already_reported = false;
}

// GoogleTest has no event for a new property, so all are sent after each step.
void ReportProperties() {
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (int i = 0; i < result.test_property_count(); ++i) {
    const testing::TestProperty& property = result.GetTestProperty(i);
    SendToSupervisor(
        to_supervisor::Property{CutMiddle(property.key(), kMaxNameBytes),
                                CutMiddle(property.value(), kMaxTextBytes)});
  }
}

}  // namespace

void ForwardResults() {
  auto* const forwarder = new ResultForwarder;
  // It goes first, because a user's listener may throw.
  Listeners().insert(Listeners().begin(), forwarder);
  // These are the failures of main() and of static initializers.
  const testing::TestResult& earlier =
      testing::UnitTest::GetInstance()->ad_hoc_test_result();
  for (int i = 0; i < earlier.total_part_count(); ++i) {
    const testing::TestPartResult& result = earlier.GetTestPartResult(i);
    if (result.failed()) forwarder->OnTestPartResult(result);
  }
}

void RunStep(StepKind step_kind, std::string_view name,
             absl::FunctionRef<void()> step) {
  PreferFastDeathTests();
  SendToSupervisor(to_supervisor::Step{step_kind, std::string(name)});
  const JournalSpan span(JournalEntry::kStep,
                         step_kind == StepKind::kBody ? "the test body" : name);
  std::optional<std::string> thrown;
  RunWatched(step, [&](const ExceptionText& exception) {
    // A listener throws this to end a test whose failure has been reported.
    if (exception.type == "testing::AssertionException" &&
        testing::Test::HasFailure()) {
      return;
    }
    ReportException(exception);
    thrown = exception.message;
  });
  if (thrown) AddReportedFailure(*thrown);
  ReportSanitizerFindings();

  if (!IsTheRankItself()) {
    // The step forked, and this is the child. It must not go on as the rank.
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);
  }
  ReportProperties();
}

}  // namespace lockstep::internal::inline rank
