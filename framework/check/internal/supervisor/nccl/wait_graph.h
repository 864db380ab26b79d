// A graph of steps that each wait for other steps, and the search for a step
// that can never happen.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_WAIT_GRAPH_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_WAIT_GRAPH_H_

#include <cstdint>
#include <map>
#include <vector>

#include "absl/functional/function_ref.h"

namespace lockstep::internal::inline nccl {

// Identifies a step. Steps that were added earlier have smaller ids.
using StepId = int64_t;
inline constexpr StepId kNoStep = 0;

// Why one step waits for another.
// From kPartner on, the other step is a match of several ranks.
enum class Reason : uint8_t {
  kSequence,  // The two belong to one call, or the host passes them in turn.
  kStream,    // The other is the end of an earlier call on the stream.
  kAwaited,   // The thread had waited for the other.
  kPartner,   // A call cannot end before its partners have started.
  kBufferedData,   // The same, unless NCCL can buffer all of the call's data.
  kFirstTransfer,  // The host connects to a peer.
  kFirstUse,       // The host makes the communicator of a lazy group.
  kBarrier,        // The host is in a barrier of the harness.
};

struct Edge {
  StepId step = kNoStep;
  Reason reason = Reason::kSequence;
};

// A step happens once it is closed and all steps that it waits for have
// happened. The graph then forgets it, so it holds only what is still pending.
class WaitGraph {
 public:
  // Returns the edges that a search follows from a step.
  using EdgesOf = absl::FunctionRef<std::vector<Edge>(StepId)>;

  // An `open` step may get more edges, and cannot happen before Close().
  StepId Add(std::vector<Edge> edges, bool open = false);
  void AddEdge(StepId step, Edge edge);
  void Close(StepId step);
  void RemoveEdgesToMatches(StepId step);

  // Lets all steps happen that can. It takes time in proportion to the pending
  // steps.
  void Advance();

  bool IsPending(StepId step) const { return steps_.contains(step); }
  std::vector<StepId> Pending() const;
  const std::vector<Edge>& edges(StepId step) const {
    return steps_.at(step).edges;
  }

  // Returns a short cycle of pending steps that one of `roots` waits for, or
  // nothing. Each edge starts at the step of the one before it, and the first
  // at that of the last.
  std::vector<Edge> FindCycle(const std::vector<StepId>& roots,
                              EdgesOf edges_of) const;

  // Returns the shortest path, of one edge or more, from one of `roots` to a
  // pending step that `is_goal`, or nothing.
  std::vector<Edge> FindPath(const std::vector<StepId>& roots, EdgesOf edges_of,
                             absl::FunctionRef<bool(StepId)> is_goal) const;

 private:
  struct Step {
    std::vector<Edge> edges;
    bool open = false;
  };

  std::map<StepId, Step> steps_;
  StepId last_ = kNoStep;
};

}  // namespace lockstep::internal::inline nccl

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_WAIT_GRAPH_H_
