// What a launcher and a worker say to each other.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_PROTOCOL_H_
#define LOCKSTEP_LAUNCH_INTERNAL_PROTOCOL_H_

#include <cstddef>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/ipc/channel.h"

namespace lockstep::internal::inline launch {

// The segments that hold a value. See segment_list.h.
using SegmentList = std::vector<Fd>;

// The comments give each message's number; texts; descriptors.
enum MessageType {
  // From either side.
  kSegments,     // ; ; the next of a parcel's
  kSegmentsEnd,  // how many there were

  // From the launcher. A parcel with the order follows the first.
  kLocalRank,  // the worker's; the launcher's process id; the checker's board
  kAllReturned,

  // From a worker. A parcel with the result means that its function returned.
  kArrived,      // its process id
  kProblem,      // ; what its checker has found
  kTestFailure,  // line; file, message
  kException,    // ; message, type, raw stack
  kLastWords,    // ; what made it call std::terminate()
  kFault,        // signal
  kRecovered,
  kStack,  // ; raw stack at a fault, at an exit or on request
};

// Longer messages lose their middle.
inline constexpr size_t kMaxMessageBytes = size_t{64} * 1024;
inline constexpr size_t kMaxNameBytes = 4096;

// A worker that has returned keeps its group open this long for peers that have
// not. Then it exits, so that one that waits for it in vain gets an error.
inline constexpr absl::Duration kLinger = absl::Seconds(1);

// Returns false, and sets errno, if it was not sent whole.
bool SendSegments(const Channel& channel, const SegmentList& segment_list);

// Adds `message` to `parcel` if it is a part of one. Returns true for the last
// part, and an error if descriptors were lost on the way.
absl::StatusOr<bool> TakeSegments(Message& message, SegmentList& segment_list);

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_PROTOCOL_H_
