// The messages between a launcher and a worker.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_PROTOCOL_H_
#define LOCKSTEP_LAUNCH_INTERNAL_PROTOCOL_H_

#include <sys/types.h>

#include <cstdint>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/nccl_event.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/ipc/channel.h"
#include "lockstep/internal/monitor/child_messages.h"
#include "lockstep/internal/process/test_bridge.h"

namespace lockstep::internal::inline launch {

// The segments of shared memory that hold one value. See segment_list.h.
using SegmentList = std::vector<Fd>;

// A SegmentList is sent as batches of file descriptors, and then a SegmentsEnd.
struct SegmentBatch {};
struct SegmentsEnd {
  size_t count = 0;
};

namespace to_worker {

// The first message. It comes with the checker's table, if the checker is on,
// and is followed by the segments of a WorkerOrder.
struct Welcome {
  int local_rank = 0;
  pid_t launcher_pid = 0;
};

// The functions of all workers have returned.
struct AllReturned {};

using Message = std::variant<Welcome, SegmentBatch, SegmentsEnd, AllReturned>;

}  // namespace to_worker

namespace to_launcher {

// A worker sends the segments of its result once its function has returned.
using Message =
    ChildMessage<Finding, NcclEvent, TestFailure, SegmentBatch, SegmentsEnd>;

}  // namespace to_launcher

// A worker that has returned keeps its group open this long for peers that have
// not. Then it exits, so that a peer that waits for it gets an error.
inline constexpr absl::Duration kLinger = absl::Seconds(1);

// Returns false, and sets errno, unless all segments were sent.
template <typename Message>
bool SendSegments(const Channel& channel, const SegmentList& segments) {
  std::vector<int> batch;
  for (const Fd& segment : segments) {
    batch.push_back(segment.get());
    if (batch.size() < Channel::kMaxFds && &segment != &segments.back())
      continue;
    if (!channel.Send<Message>(SegmentBatch(), batch)) return false;
    batch.clear();
  }
  return channel.Send<Message>(SegmentsEnd{segments.size()});
}

// If `received` is a batch, adds it to `segments`. If it is their end, fails
// unless all have arrived.
template <typename Message>
absl::Status TakeSegments(Received<Message>& received, SegmentList& segments) {
  if (std::holds_alternative<SegmentBatch>(received.message)) {
    for (Fd& segment : received.fds) segments.push_back(std::move(segment));
  }
  const auto* end = std::get_if<SegmentsEnd>(&received.message);
  if (end == nullptr || end->count == segments.size()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("only ", segments.size(), " of ", end->count,
                   " pieces of shared memory arrived. Raise the limit on open "
                   "files (ulimit -n)"));
}

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_PROTOCOL_H_
