// Passes bytes of any size between processes. A payload is a memfd that is sent
// along with a message, so the sender never waits for a reader. The kernel
// frees it when its last file descriptor is closed.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_MEMFD_PAYLOAD_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_MEMFD_PAYLOAD_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline harness {

absl::StatusOr<Fd> MakePayload(std::string_view bytes);

// Returns the bytes of a payload or a bundle, for sending them to another node.
// Fails for more than 1,000 MiB.
absl::StatusOr<std::string> ReadPayload(const Fd& payload);

// Returns a bundle, which is one payload that holds all of `payloads`.
absl::StatusOr<Fd> Bundle(const std::vector<Fd>& payloads);

// Returns the bytes of each payload in the bundle, in order. Several processes
// may read one bundle at the same time.
absl::StatusOr<std::vector<std::string>> Unbundle(const Fd& bundle);

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_MEMFD_PAYLOAD_H_
