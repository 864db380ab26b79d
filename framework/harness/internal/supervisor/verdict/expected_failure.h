// Judges a test that is meant to fail, as a pure function.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_EXPECTED_FAILURE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_EXPECTED_FAILURE_H_

#include <string>
#include <string_view>

#include "lockstep/harness/internal/supervisor/verdict/verdict.h"
#include "lockstep/harness/world.h"

namespace lockstep::internal::inline verdict {

// How a test fell short of what was expected, or nothing if it did not.
// `report` has the words for its verdict.
std::string UnmetExpectation(const ExpectedFailure& expected,
                             const Verdict& verdict, std::string_view report);

// Whether no test can fail so with the checker off.
bool NeedsTheChecker(const ExpectedFailure& expected);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_EXPECTED_FAILURE_H_
