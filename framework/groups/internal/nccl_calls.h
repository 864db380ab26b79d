// What the checker does for the calls of NCCL and NCCL-on-CPU alone. It tells
// the supervisor of them, where check/internal/supervisor/nccl applies NCCL's
// rules of order.

#ifndef LOCKSTEP_GROUPS_INTERNAL_NCCL_CALLS_H_
#define LOCKSTEP_GROUPS_INTERNAL_NCCL_CALLS_H_

#include <cstdint>
#include <mutex>
#include <set>
#include <tuple>

#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/groups/internal/call_state.h"
#include "lockstep/groups/internal/request.h"

namespace lockstep::internal::inline groups {

// The communicators and streams of one checked backend. It is thread-safe.
class NcclStreams {
 public:
  NcclStreams(Recorder& recorder, const GroupFacts& group)
      : recorder_(recorder), group_(group) {}

  // Completes an annotated request with its stream, and with whether it is
  // captured in a CUDA graph.
  void Place(Request& request, bool batched);
  // Completes a placed request with the connections that it makes. Call it in
  // the order in which the backend gets the calls.
  void Connect(Request& request);

 private:
  Recorder& recorder_;
  const GroupFacts& group_;

  std::mutex mutex_;
  uint64_t joined_ = 0;  // The group's id, once the supervisor knows of it.
  // The side, peer and tag of each kind of send and receive that was made.
  std::set<std::tuple<Side, int, int>> connected_;
  bool has_communicator_ = false;
};

// On NCCL a call may use the buffers of an earlier call on its stream. On the
// CPU it needs that call's results for its shadows, so this waits for them.
void AwaitEarlierUsesOfBuffers(const Request& request);

// Whether the host blocks in a call with `asyncOp = false` until it has ended.
// On a GPU only a barrier does.
bool BlocksIfSynchronous(Family family, const Call& call);

// Tells the supervisor that the calling thread is about to make `call`.
void AnnounceCall(const CallState& call, const Request& request);

// Tells the supervisor that `thread` waits for one call, or for the calls of
// one batch. It does nothing for other backends. `blocks` says that the wait
// blocks the host even on a GPU, as one with a timeout does.
void AnnounceWait(const CallStates& calls, bool blocks, int thread);

// Whether an untimed wait for the calls blocks the thread in this process.
bool WaitBlocksHost(const CallStates& calls);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_NCCL_CALLS_H_
