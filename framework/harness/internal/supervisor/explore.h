// Runs a test under one schedule after another, and shrinks the first that
// fails.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_EXPLORE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_EXPLORE_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "lockstep/harness/internal/supervisor/test_run.h"

namespace lockstep::internal::inline supervisor {

// Runs the test without delays, then under `count` schedules, and then with
// spawned ranks if `also_spawn` is set. Returns the run to report: the simplest
// that failed, or else the one without delays. Prints its progress every few
// seconds.
absl::StatusOr<RunResult> Explore(int count, uint64_t seed, bool also_spawn,
                                  RunVariation run);

// Runs the case under the schedule of --lockstep_seed. A run that comes to none
// of its delays has replayed nothing, and so cannot pass.
absl::StatusOr<RunResult> ReplaySchedule(const Schedule& schedule,
                                         RunVariation run);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_EXPLORE_H_
