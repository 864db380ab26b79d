// Runs a test under one schedule after another, and shrinks the first that
// fails.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_EXPLORE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_EXPLORE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lockstep/faults/internal/schedule.h"
#include "lockstep/harness/internal/supervisor/test_run.h"
#include "lockstep/harness/internal/supervisor/verdict/verdict.h"

namespace lockstep::internal::inline supervisor {

struct Outcome {
  RunResult run;  // The one to report: the failure, or else the plain run.
  Verdict verdict;
  int schedules = 0;               // How many were tried.
  std::vector<std::string> notes;  // What the failure needs.
};

using RunUnder = absl::FunctionRef<absl::StatusOr<RunResult>(const Schedule&)>;

// Runs it once, under a schedule that may be empty.
absl::StatusOr<Outcome> Replay(const Schedule& schedule, RunUnder run);

// Runs it plainly, and then under up to `count` schedules. Prints its progress
// every few seconds.
absl::StatusOr<Outcome> Explore(int count, uint64_t seed, RunUnder run);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_EXPLORE_H_
