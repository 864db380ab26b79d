// What a rank does on NCCL groups, as plain data for NCCL's rules of order.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_NCCL_EVENT_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_NCCL_EVENT_H_

#include <cstdint>
#include <variant>
#include <vector>

#include "lockstep/check/internal/common/call.h"
#include "lockstep/check/nccl_mode.h"

namespace lockstep::internal::inline check {

namespace nccl_event {

// It comes before the rank's first call in the group.
struct Join {
  uint64_t group = 0;
  std::vector<int> ranks;
  NcclMode mode = NcclMode::kLazyAndEager;
};

// A thread is about to give a call to the backend. A batched call takes effect
// only at the next EndBatch.
struct Issue {
  int thread = 0;
  Call call;
  // The threads whose next calls could just as well have come before this one.
  std::vector<int> rivals;
};

// The device has come to a call as it replays a CUDA graph.
struct Replay {
  Call call;
};

struct EndBatch {
  int thread = 0;
  uint64_t group = 0;
};

// A thread has made its later calls wait for the call with this serial.
struct Await {
  int thread = 0;
  int64_t serial = 0;
  // Whether the thread itself blocks too, as in a wait for a barrier.
  bool blocks_host = false;
};

// A thread blocks until all calls of the rank in the group have ended.
struct AwaitGroup {
  int thread = 0;
  uint64_t group = 0;
};

// The backend has refused the call with this serial.
struct Withdraw {
  int64_t serial = 0;
};

// The rank has aborted the group, or one of its calls has failed. No call in it
// needs an answer any more.
struct GiveUp {
  uint64_t group = 0;
};

// A thread waits for all calls of the rank, which makes no more in this case.
struct Finish {
  int thread = 0;
  // Whether the device may still replay graphs. Another Finish follows then.
  bool replays_may_follow = false;
};

}  // namespace nccl_event

using NcclEvent =
    std::variant<nccl_event::Join, nccl_event::Issue, nccl_event::Replay,
                 nccl_event::EndBatch, nccl_event::Await,
                 nccl_event::AwaitGroup, nccl_event::Withdraw,
                 nccl_event::GiveUp, nccl_event::Finish>;

// Returns which of its group's streams a call runs on: the peer, if the pair
// has a communicator of its own, and otherwise kGroupStream. For kLazyAndEager,
// two calls get the same answer only if they share a stream in both modes.
inline int StreamOf(const Call& call, NcclMode mode) {
  const bool of_pair = mode != NcclMode::kEager &&
                       call.side != Side::kCollective && !call.batched;
  return of_pair ? call.peer : kGroupStream;
}

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_NCCL_EVENT_H_
