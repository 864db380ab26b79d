#include "lockstep/launch/internal/protocol.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::launch {

bool SendParcel(const Channel& channel, const Parcel& parcel) {
  std::vector<int> batch;
  for (const Fd& segment : parcel) {
    batch.push_back(segment.get());
    if (batch.size() < Channel::kMaxFds && &segment != &parcel.back()) continue;
    if (!channel.Send(kSegments, 0, {}, batch)) return false;
    batch.clear();
  }
  return channel.Send(kParcel, std::ssize(parcel));
}

absl::StatusOr<bool> TakeParcelPart(Message& message, Parcel& parcel) {
  if (message.type == kSegments) {
    std::ranges::move(message.fds, std::back_inserter(parcel));
  }
  if (message.type != kParcel) return false;
  if (message.number == std::ssize(parcel)) return true;
  return absl::ResourceExhaustedError(
      absl::StrCat("only ", parcel.size(), " of ", message.number,
                   " pieces of shared memory arrived. Raise the limit on open "
                   "files (ulimit -n)"));
}

}  // namespace lockstep::internal::launch
