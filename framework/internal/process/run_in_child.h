// Runs a function where it can neither hang, crash nor change the caller.

#ifndef LOCKSTEP_INTERNAL_PROCESS_RUN_IN_CHILD_H_
#define LOCKSTEP_INTERNAL_PROCESS_RUN_IN_CHILD_H_

#include <sys/types.h>

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline process {

// Runs a function in a fork of this process, while the caller goes on.
class ChildCall {
 public:
  explicit ChildCall(absl::FunctionRef<std::string()> function);
  ChildCall(const ChildCall&) = delete;
  // Kills the child if it still runs.
  ~ChildCall();

  // Returns what the function returned, or kills the child after `limit`. An
  // error's message completes "it ...". Call it at most once.
  absl::StatusOr<std::string> Finish(absl::Duration limit);

 private:
  absl::StatusOr<pid_t> pid_;  // It is 0 once the child has been reaped.
  Fd result_;
};

inline absl::StatusOr<std::string> RunInChild(
    absl::FunctionRef<std::string()> function, absl::Duration limit) {
  return ChildCall(function).Finish(limit);
}

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_RUN_IN_CHILD_H_
