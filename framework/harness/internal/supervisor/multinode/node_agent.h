// The main loop of every node of a cluster other than node 0.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_AGENT_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_AGENT_H_

#include "absl/status/statusor.h"
#include "lockstep/harness/internal/supervisor/multinode/node_link.h"
#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"

namespace lockstep::internal::inline multinode {

// Starts, watches and ends ranks as node 0 says, and forwards all their events
// to it. The agent decides nothing itself. Returns the status to exit with, or
// an error that says how node 0 was lost.
absl::StatusOr<int> RunNodeAgent(NodeLink& link, RankLauncher& launcher);

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_AGENT_H_
