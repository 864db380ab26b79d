// A call on its way through the real backend, and the work that its caller
// gets.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_
#define LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/check/recorder.h"
#include "lockstep/groups/internal/request.h"
#include "torch/csrc/distributed/c10d/Work.hpp"

namespace lockstep::internal {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The caller's hold on a call. To let go of the last before its completion was
// observed is `unwaited-work`.
class Claim;
using Claims = std::vector<std::shared_ptr<Claim>>;

// Checks a stamped request, puts shadows in the place of its tensors, and then
// calls `pass_on`. Throws RefusedCall, or what that throws.
//
// `may_block` says that the backend may complete the call before it returns.
// The call's claim is also added to `batch`, unless that is null.
WorkPtr RunChecked(Recorder& recorder, Request request, bool may_block,
                   Claims* batch, absl::FunctionRef<WorkPtr()> pass_on);

// The work for all calls of a batch. `real` is null if they are complete.
WorkPtr WorkOfBatch(WorkPtr real, Claims claims);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_
