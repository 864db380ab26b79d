// Reads the environment variables of a task that srun started.

#ifndef LOCKSTEP_CLUSTER_INTERNAL_SLURM_H_
#define LOCKSTEP_CLUSTER_INTERNAL_SLURM_H_

#include "lockstep/cluster/internal/variables.h"

namespace lockstep::internal::inline cluster {

// Returns false in a batch script and in an interactive shell. They have a
// task's variables, but no peers are started with them.
bool IsSlurmTask(VariableReader& reader);

Placement ReadSlurm(VariableReader& reader);

}  // namespace lockstep::internal::inline cluster

#endif  // LOCKSTEP_CLUSTER_INTERNAL_SLURM_H_
