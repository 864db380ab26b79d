#include "lockstep/harness/report_error.h"

#include <string>

#include "lockstep/harness/gtest_internals.h"
#include "lockstep/harness/report.h"

namespace lockstep::internal {

void ReportError(const testing::TestInfo* test, std::string_view message,
                 testing::TestPartResult::Type type) {
  const Verdict verdict{.causes = {{.sentence = std::string(message)}}};
  AddResult(type, test != nullptr ? test->file() : nullptr,
            test != nullptr ? test->line() : -1,
            WriteReport(verdict, {})[0].text);
}

}  // namespace lockstep::internal
