// The ranks on all nodes of a cluster, as node 0 sees them.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_CLUSTER_RANK_PROCESSES_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_CLUSTER_RANK_PROCESSES_H_

#include <memory>

#include "absl/status/statusor.h"
#include "lockstep/harness/internal/supervisor/multinode/node_rendezvous.h"
#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"

namespace lockstep::internal::inline multinode {

// The result runs node 0's share of the ranks itself, and forwards calls for
// the others to the agent on their node. It moves their events to node 0's
// clock, and compares all ranks' calls in a ReplayChecker.
//
// `launcher` and `nodes` must outlive the result, and can serve only one at a
// time.
absl::StatusOr<std::unique_ptr<RankProcesses>> MakeClusterRankProcesses(
    RankLauncher& launcher, Nodes& nodes, int world_size, bool check);

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_CLUSTER_RANK_PROCESSES_H_
