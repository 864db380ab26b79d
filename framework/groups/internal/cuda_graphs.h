// Lets the checker see when a CUDA graph is captured, and when it is replayed.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CUDA_GRAPHS_H_
#define LOCKSTEP_GROUPS_INTERNAL_CUDA_GRAPHS_H_

#include "lockstep/check/internal/common/call.h"
#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/groups/internal/call_observer.h"

namespace lockstep::internal::inline groups {

// Whether the calling thread's current CUDA stream is capturing. A call on it
// is then recorded and not run. Asking any work whether it has completed would
// query a CUDA event, which invalidates the capture.
bool IsCapturingGraph();

// A replay runs no code of c10d. So the checker adds a host function to the
// graph, which posts the captured calls again at each replay. Calls that are
// paired in their order share one such function, as the branches of a graph run
// in no fixed order.
//
// Call PrepareReplays() before the backend captures `call`, so that the
// function runs before a kernel that may hang. Call AddToReplays() once the
// backend has taken the call.
void PrepareReplays(Recorder& recorder, const Call& call);
void AddToReplays(const ObservedCall& captured);

// Whether this process has called PrepareReplays().
bool MayHaveReplays();

// Blocks until the device has run all graphs that were launched. Returns the
// driver's CUresult.
int AwaitReplays();

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CUDA_GRAPHS_H_
