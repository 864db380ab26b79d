// Runs a test once for each call at which one of its faults could fire.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FAULT_SWEEP_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FAULT_SWEEP_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/faults/fault.h"
#include "lockstep/harness/internal/supervisor/test_run.h"

namespace lockstep::internal::inline supervisor {

// Returns the fault whose moment is each call, or null if there is none.
const PlannedFault* SweptFault(const std::vector<PlannedFault>& faults);

// Returns the faults of one run. Without a `site`, the ranks only count the
// calls of the swept fault.
std::vector<PlannedFault> FaultsOfRun(std::vector<PlannedFault> faults,
                                      const std::optional<FaultSite>& site);

// Tries `fault` at each call of `plain`, the run without it, if that has
// passed. Returns the first run that fails, or else `plain`. It is an error if
// the fault never fires.
absl::StatusOr<RunResult> SweepFault(const PlannedFault& fault, RunResult plain,
                                     RunVariation run);

// Runs the test with `fault` at the site that a seed names. It is an error if
// the fault does not fire there.
absl::StatusOr<RunResult> ReplayFault(const PlannedFault& fault,
                                      const FaultSite& site, RunVariation run);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FAULT_SWEEP_H_
