// Calls on their way through the real backend, and the work that callers get.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_
#define LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_

#include <memory>
#include <mutex>
#include <optional>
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

  // The caller has aborted all calls so far, or waited for all.
  void ObserveAll();
  void LandAll();

 private:
  void Remember(const std::shared_ptr<Claim>& claim);
  Claims Remembered();

  Recorder& recorder_;
  const Family family_;
  std::optional<Claims> batch_;

  std::mutex mutex_;
  std::vector<std::weak_ptr<Claim>> claims_;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_
