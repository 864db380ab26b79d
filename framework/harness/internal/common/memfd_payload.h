// Bytes of any size, in nameless files that go with a message. Nobody has to
// wait for a reader, and they end with their last descriptor.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_MEMFD_PAYLOAD_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_MEMFD_PAYLOAD_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline harness {

absl::StatusOr<Fd> MakePayload(std::string_view bytes);

// The bytes of a parcel or a bundle, to send them to another node. Fails for
// more than 1,000 MiB.
absl::StatusOr<std::string> ReadPayload(const Fd& payload);

// One parcel that holds all of `parcels`.
absl::StatusOr<Fd> Bundle(const std::vector<Fd>& payloads);

// The bytes of each parcel in it, in order. Several may read one at a time.
absl::StatusOr<std::vector<std::string>> Unbundle(const Fd& bundle);

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_MEMFD_PAYLOAD_H_
