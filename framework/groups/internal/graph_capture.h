// Tells the checker when the program is capturing a CUDA graph.

#ifndef LOCKSTEP_GROUPS_INTERNAL_GRAPH_CAPTURE_H_
#define LOCKSTEP_GROUPS_INTERNAL_GRAPH_CAPTURE_H_

namespace lockstep::internal::inline groups {

// Whether the calling thread's current CUDA stream is capturing. A call on it
// is then recorded and not run. Asking any work whether it has completed would
// query a CUDA event, which invalidates the capture.
bool IsCapturingGraph();

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_GRAPH_CAPTURE_H_
