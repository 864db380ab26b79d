// The variables of a task that srun started.

#ifndef LOCKSTEP_CLUSTER_INTERNAL_SLURM_H_
#define LOCKSTEP_CLUSTER_INTERNAL_SLURM_H_

#include "lockstep/cluster/internal/variables.h"

namespace lockstep::internal::inline cluster {

// False in a batch script and in an interactive shell. They have a task's
// variables, but no peer is coming.
bool IsSlurmTask(VariableReader& reader);

Placement ReadSlurm(VariableReader& reader);

}  // namespace lockstep::internal::inline cluster

#endif  // LOCKSTEP_CLUSTER_INTERNAL_SLURM_H_
