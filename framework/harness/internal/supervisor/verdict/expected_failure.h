// Judges a test that is meant to fail, as a pure function.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_EXPECTED_FAILURE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_EXPECTED_FAILURE_H_

#include <string>
#include <string_view>

#include "lockstep/harness/internal/supervisor/verdict/verdict.h"
#include "lockstep/harness/world.h"

namespace lockstep::internal::inline verdict {

// Returns how `verdict` differs from the expected failure, or an empty string
// if it does not. `report` is the text of the verdict's report.
std::string UnmetExpectation(const ExpectedFailure& expected,
                             const Verdict& verdict, std::string_view report);

// Returns whether only the checker can cause the expected failure.
bool NeedsTheChecker(const ExpectedFailure& expected);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_EXPECTED_FAILURE_H_
