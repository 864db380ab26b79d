// A process's place among those that torchrun, Slurm or MPI started with it.
//
//   absl::StatusOr<lockstep::Cluster> cluster = lockstep::DetectCluster();
//   if (!cluster.ok()) return Fail(cluster.status().message());
//   std::cout << cluster->rank << " of " << cluster->world_size;
//
// Only reads variables: it neither blocks nor talks to another process. Spaces
// around a value are ignored, and an empty variable counts as unset.

#ifndef LOCKSTEP_CLUSTER_CLUSTER_H_
#define LOCKSTEP_CLUSTER_CLUSTER_H_

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

enum class ClusterKind {
  kLocal,     // A process by itself.
  kTorchrun,  // Or anything else that sets RANK and WORLD_SIZE.
  kSlurm,     // A task of srun.
  kMpi,       // Open MPI, MPICH, Intel MPI or MVAPICH.
};

struct Cluster {
  ClusterKind kind = ClusterKind::kLocal;
  int rank = 0;
  int world_size = 1;
  // Among the processes on this node.
  int local_rank = 0;

  // Empty where the launcher does not say.
  std::optional<int> local_world_size;
  std::optional<int> node_rank;
  std::optional<int> nodes;

  // Where the ranks meet. MASTER_ADDR and MASTER_PORT win. Without them, Slurm
  // tasks use their first host and a port made from the job and the step.
  std::string master_address = "127.0.0.1";
  int master_port = 29500;
  // Whether the launcher's own store listens there, as torchrun's does.
  bool launcher_hosts_store = false;
  // How often the launcher has restarted the ranks.
  int restarts = 0;
};

using EnvironmentVariables = std::map<std::string, std::string>;

// Those of this process, now.
EnvironmentVariables ProcessVariables();

// Finds the innermost launcher: torchrun, then MPI, then Slurm. A Slurm batch
// script or interactive shell is not a task, so what it runs itself is local.
// A variable that is malformed or missing, or that contradicts another, is an
// InvalidArgument error that names it.
absl::StatusOr<Cluster> DetectCluster(
    const EnvironmentVariables& variables = ProcessVariables());

// The same for a launcher that you know of. Ignores the others' variables.
absl::StatusOr<Cluster> ReadCluster(
    ClusterKind kind,
    const EnvironmentVariables& variables = ProcessVariables());

}  // namespace lockstep

#endif  // LOCKSTEP_CLUSTER_CLUSTER_H_
