// Runs calls through the checker and the real backend, and wraps the work that
// callers get.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_
#define LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/groups/internal/call_state.h"
#include "lockstep/groups/internal/nccl_calls.h"
#include "lockstep/groups/internal/request.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"

namespace lockstep::internal::inline groups {

// The program's reference to a call, shared by all works of that call. Its
// destruction tells the checker that the program has dropped the call.
class WorkHandle;
using WorkHandles = std::vector<std::shared_ptr<WorkHandle>>;

// Runs the calls of one checked backend. For each call it applies injected
// faults, refuses wrong peers and layouts, starts a CallState, and returns a
// work that reports the program's waits to that state.
//
// It is thread-safe, except that a batch belongs to one thread, as in a real
// backend.
class CheckedCalls {
 public:
  // `group` must outlive this object.
  CheckedCalls(Recorder& recorder, const GroupFacts& group)
      : recorder_(recorder), group_(group), nccl_(recorder, group) {}

  // Checks an annotated request, replaces its tensors with shadows, and then
  // calls `pass_on`. Throws RefusedCall, or whatever `pass_on` throws.
  //
  // `blocks` means that even Gloo and NCCL complete this call before returning.
  WorkPtr Run(Request request, bool blocks,
              absl::FunctionRef<WorkPtr()> pass_on);

  void StartBatch();
  // Returns one work for all calls since StartBatch(). `pass_on` ends the batch
  // of the backend, and returns null if they are already complete.
  WorkPtr EndBatch(absl::FunctionRef<WorkPtr()> pass_on);

 private:
  struct Batch {
    WorkHandles handles;
    bool connects = false;     // Whether a call of it makes a connection.
    bool synchronous = false;  // Whether its last call has `asyncOp = false`.
  };

  // Refuses a call that the backend would silently get wrong, unless an Allow
  // permits it. Returns whether the layouts of its tensors are supported.
  bool RequireSupported(Request& request);
  // On NCCL-on-CPU, puts a collective after those that the callbacks of the
  // thread's earlier collectives make. Refuses it if that is no longer
  // possible.
  void KeepOrderOfCallbacks(Call& call);
  [[noreturn]] void RefuseUnorderedPair(const Call& call, const Call& rival);
  // Posts the call and passes it on. `may_complete` says that the backend may
  // block until the call has completed.
  void Start(CallState& call, Request& request, bool may_complete,
             bool right_layouts, absl::FunctionRef<WorkPtr()> pass_on);

  Recorder& recorder_;
  const GroupFacts& group_;
  NcclStreams nccl_;
  std::optional<Batch> batch_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CHECKED_WORK_H_
