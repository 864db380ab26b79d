// Runs a function where it can neither hang, crash nor change the caller.

#ifndef LOCKSTEP_INTERNAL_PROCESS_RUN_IN_CHILD_H_
#define LOCKSTEP_INTERNAL_PROCESS_RUN_IN_CHILD_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace lockstep::internal::inline process {

// Returns what `function` returned in a fork of this process, which is killed
// after `limit`. An error's message completes "it ...".
absl::StatusOr<std::string> RunInChild(
    absl::FunctionRef<std::string()> function, absl::Duration limit);

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_RUN_IN_CHILD_H_
