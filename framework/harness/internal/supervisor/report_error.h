// Fails a test for a cause that is not any rank's.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_ERROR_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_ERROR_H_

#include <string_view>

#include "absl/status/status.h"
#include "gtest/gtest.h"

namespace lockstep::internal::inline supervisor {

// Adds "[lockstep] error: <message>" to `test`, which must be the current one,
// or to the run if it is null. After a fatal failure, a test that has not begun
// does not run.
void ReportError(const testing::TestInfo* test, std::string_view message,
                 testing::TestPartResult::Type type =
                     testing::TestPartResult::kNonFatalFailure);

// Returns the error for a seed whose delays or fault cannot be replayed.
absl::Status SeedDoesNotFit(std::string_view why);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_REPORT_ERROR_H_
