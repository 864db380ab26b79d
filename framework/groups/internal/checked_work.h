// Calls on their way through the real backend, and the work that callers get.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_
#define LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/groups/internal/call_state.h"
#include "lockstep/groups/internal/request.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"

namespace lockstep::internal::inline groups {

// False for a backend that is not checked.
bool HasCallsInFlight(const c10d::Backend& backend);

// The caller's hold on a call, which its works share.
class WorkHandle;
using Claims = std::vector<std::shared_ptr<WorkHandle>>;

// Of one backend. Thread-safe, though a batch is one thread's, as in a backend.
class CheckedCalls {
 public:
  CheckedCalls(Recorder& recorder, Family family)
      : recorder_(recorder), family_(family) {}

  // Checks a stamped request, puts shadows in the place of its tensors, and
  // then calls `pass_on`. Throws RefusedCall, or what that throws.
  //
  // `blocks` says that even Gloo or NCCL complete the call before they return.
  WorkPtr Run(Request request, bool blocks,
              absl::FunctionRef<WorkPtr()> pass_on);

  void StartBatch();
  // The work for all calls since then. `real` is null if they are complete.
  WorkPtr EndBatch(WorkPtr real);

 private:
  // Refuses a call that the backend would get wrong without a word. Returns
  // whether the layouts of its tensors are right.
  bool RequireSound(Request& request);

  Recorder& recorder_;
  const Family family_;
  std::optional<Claims> batch_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_
