// Runs the phases of a case one after another.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PHASES_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PHASES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lockstep/harness/internal/supervisor/test_run.h"

namespace lockstep::internal::inline supervisor {

// Calls `run` with the options of each phase, until one does not pass. Returns
// the result of the last that ran. Each phase gets the faults that have not
// fired yet and can fire in it.
absl::StatusOr<RunResult> RunPhases(
    RunOptions options, const std::vector<int64_t>& sizes,
    absl::FunctionRef<absl::StatusOr<RunResult>(const RunOptions&)> run);

// Returns the lines of a report that say which phase `result` is of, and what
// was injected before it.
std::vector<std::string> NotesOnPhases(const RunResult& result);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PHASES_H_
