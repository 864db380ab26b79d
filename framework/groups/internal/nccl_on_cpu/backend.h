// NCCL-on-CPU: a c10d::Backend with the interface and the results of
// ProcessGroupNCCL, for CPU tensors.

#ifndef LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_BACKEND_H_
#define LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_BACKEND_H_

#include "lockstep/check/nccl_mode.h"
#include "torch/csrc/distributed/c10d/ProcessGroupGloo.hpp"

namespace lockstep::internal::inline groups {

// Blocks until all members have made the call. The result is not checked.
c10::intrusive_ptr<c10d::Backend> NewNcclOnCpu(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    const c10::intrusive_ptr<c10d::ProcessGroupGloo::Options>& gloo,
    NcclMode mode);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_BACKEND_H_
