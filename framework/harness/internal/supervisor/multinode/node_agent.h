// The life of each node of a cluster but the first.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_AGENT_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_AGENT_H_

#include "absl/status/statusor.h"
#include "lockstep/harness/internal/supervisor/multinode/node_link.h"
#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"

namespace lockstep::internal::inline multinode {

// Starts, watches and ends ranks as the first node says, and tells it all that
// they do. Returns the status to exit with, or how that node was lost.
absl::StatusOr<int> RunNodeAgent(NodeLink& link, RankLauncher& launcher);

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_AGENT_H_
