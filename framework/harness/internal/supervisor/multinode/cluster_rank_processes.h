// The ranks on all nodes of a cluster, as the first node sees them.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_CLUSTER_RANK_PROCESSES_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_CLUSTER_RANK_PROCESSES_H_

#include <memory>

#include "absl/status/statusor.h"
#include "lockstep/harness/internal/supervisor/multinode/node_rendezvous.h"
#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"

namespace lockstep::internal::inline multinode {

// `host` and `nodes` have one crew at a time, and must outlive it.
absl::StatusOr<std::unique_ptr<RankProcesses>> MakeClusterRankProcesses(
    RankLauncher& launcher, Nodes& nodes, int world_size, bool check);

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_CLUSTER_RANK_PROCESSES_H_
