// Finds a process's place among the processes that torchrun, Slurm or MPI
// started together.
//
//   absl::StatusOr<lockstep::Cluster> cluster = lockstep::DetectCluster();
//   if (!cluster.ok()) return Fail(cluster.status().message());
//   std::cout << cluster->rank << " of " << cluster->world_size;
//
// These functions read environment variables. Under `srun --pty` they also look
// at the task's process in /proc, to recognize an interactive shell.
// Any process may call them, and they neither block nor communicate. Spaces
// around a value are ignored, and an empty variable counts as unset.

#ifndef LOCKSTEP_CLUSTER_CLUSTER_H_
#define LOCKSTEP_CLUSTER_CLUSTER_H_

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

enum class ClusterKind {
  kLocal,     // A single process, without a launcher.
  kTorchrun,  // Or anything else that sets RANK and WORLD_SIZE.
  kSlurm,     // A task of srun.
  kMpi,       // Open MPI, MPICH, Intel MPI or MVAPICH.
};

struct Cluster {
  ClusterKind kind = ClusterKind::kLocal;
  int rank = 0;
  int world_size = 1;
  // The rank among the processes on this node.
  int local_rank = 0;

  // These are empty if the launcher does not provide them.
  std::optional<int> local_world_size;
  std::optional<int> node_rank;
  std::optional<int> nodes;

  // The address at which the ranks find each other. MASTER_ADDR and MASTER_PORT
  // take precedence. Without them, Slurm tasks use the first host of their
  // step, and a port derived from the job and step ids.
  std::string master_address = "127.0.0.1";
  int master_port = 29500;
  // Whether the launcher's own store listens there, as torchrun's does.
  bool launcher_hosts_store = false;
  // How often the launcher has restarted the ranks.
  int restarts = 0;
};

using EnvironmentVariables = std::map<std::string, std::string>;

// Returns this process's current environment variables.
EnvironmentVariables ProcessVariables();

// Detects the innermost launcher, trying torchrun, then MPI, then Slurm. A
// Slurm batch script or interactive shell is not a task, so a program that it
// runs directly is kLocal. If a variable is malformed, is missing or
// contradicts another, returns an InvalidArgument error that names it.
absl::StatusOr<Cluster> DetectCluster(
    const EnvironmentVariables& variables = ProcessVariables());

// Like DetectCluster(), for a launcher that you already know. The variables of
// other launchers are ignored.
absl::StatusOr<Cluster> ReadCluster(
    ClusterKind kind,
    const EnvironmentVariables& variables = ProcessVariables());

}  // namespace lockstep

#endif  // LOCKSTEP_CLUSTER_CLUSTER_H_
