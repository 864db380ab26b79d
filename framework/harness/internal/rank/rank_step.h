// Runs users' code in a rank, and sends what it reports to the supervisor.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_STEP_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_STEP_H_

#include <string_view>

#include "absl/functional/function_ref.h"
#include "lockstep/harness/internal/common/protocol.h"

namespace lockstep::internal::inline rank {

// Sends GoogleTest's failures so far, and all later results, to the supervisor.
void ForwardResults();

// Announces the step and runs it. Whatever it throws becomes a fatal failure of
// the current test. Reports show stacks down to this function.
void RunStep(StepKind step_kind, std::string_view name,
             absl::FunctionRef<void()> step);

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_STEP_H_
