#include "lockstep/harness/internal/supervisor/report_error.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/supervisor/report/report.h"

namespace lockstep::internal::inline supervisor {

void ReportError(const testing::TestInfo* test, std::string_view message,
                 testing::TestPartResult::Type type) {
  const Verdict verdict{.causes = {{.sentence = std::string(message)}}};
  AddResult(type, test != nullptr ? test->file() : nullptr,
            test != nullptr ? test->line() : -1,
            WriteReport(verdict, {})[0].text);
}

absl::Status SeedDoesNotFit(std::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrCat(why,
                   ". The seed may be another test's: use the report's whole "
                   "rerun command, with its filter"));
}

}  // namespace lockstep::internal::inline supervisor
