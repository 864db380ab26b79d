#include "lockstep/launch/internal/protocol.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::inline launch {

bool SendSegments(const Channel& channel, const SegmentList& segment_list) {
  std::vector<int> batch;
  for (const Fd& segment : segment_list) {
    batch.push_back(segment.get());
    if (batch.size() < Channel::kMaxFds && &segment != &segment_list.back())
      continue;
    if (!channel.Send(kSegments, 0, {}, batch)) return false;
    batch.clear();
  }
  return channel.Send(kSegmentsEnd, std::ssize(segment_list));
}

absl::StatusOr<bool> TakeSegments(Message& message, SegmentList& segment_list) {
  if (message.type == kSegments) {
    std::ranges::move(message.fds, std::back_inserter(segment_list));
  }
  if (message.type != kSegmentsEnd) return false;
  if (message.number == std::ssize(segment_list)) return true;
  return absl::ResourceExhaustedError(
      absl::StrCat("only ", segment_list.size(), " of ", message.number,
                   " pieces of shared memory arrived. Raise the limit on open "
                   "files (ulimit -n)"));
}

}  // namespace lockstep::internal::inline launch
