// The life of each node of a cluster but the first.

#ifndef LOCKSTEP_HARNESS_FOLLOWER_H_
#define LOCKSTEP_HARNESS_FOLLOWER_H_

#include "absl/status/statusor.h"
#include "lockstep/harness/host.h"
#include "lockstep/harness/node_link.h"

namespace lockstep::internal {

// Starts, watches and ends ranks as the first node says, and tells it all that
// they do. Returns the status to exit with, or how that node was lost.
absl::StatusOr<int> Follow(NodeLink& link, Host& host);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_FOLLOWER_H_
