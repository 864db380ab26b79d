// Runs a test under one schedule after another, and shrinks the first that
// fails.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_EXPLORE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_EXPLORE_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lockstep/faults/internal/schedule.h"
#include "lockstep/harness/internal/supervisor/test_run.h"

namespace lockstep::internal::inline supervisor {

// Runs the test once, with the injected delays of a schedule.
using RunUnder = absl::FunctionRef<absl::StatusOr<RunResult>(const Schedule&)>;

// Runs the test without delays, and then under up to `count` schedules. Returns
// the run to report: the simplest that failed, or else the one without delays.
// Prints its progress every few seconds.
absl::StatusOr<RunResult> Explore(int count, uint64_t seed, RunUnder run);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_EXPLORE_H_
