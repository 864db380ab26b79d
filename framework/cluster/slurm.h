// The variables of a task that srun started.

#ifndef LOCKSTEP_CLUSTER_SLURM_H_
#define LOCKSTEP_CLUSTER_SLURM_H_

#include "lockstep/cluster/variables.h"

namespace lockstep::internal {

// False in a batch script and in an interactive shell. They have a task's
// variables, but no peer is coming.
bool IsSlurmTask(VariableReader& reader);

Placement ReadSlurm(VariableReader& reader);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_CLUSTER_SLURM_H_
