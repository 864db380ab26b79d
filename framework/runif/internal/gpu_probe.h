// Counts GPUs through NVIDIA's driver, without LibTorch.

#ifndef LOCKSTEP_RUNIF_INTERNAL_GPU_PROBE_H_
#define LOCKSTEP_RUNIF_INTERNAL_GPU_PROBE_H_

#include <string>
#include <vector>

namespace lockstep::internal::inline runif {

struct Gpus {
  int count = 0;
  bool bf16 = false;
  std::string note;                // Why the count is 0.
  std::vector<std::string> uuids;  // In hex.
};

// CUDA cannot be used in a fork of a process that has initialised it, so this
// leaves that to a child. `driver` is given to dlopen().
Gpus ProbeGpus(const std::string& driver = "libcuda.so.1");

// Whether this process has initialised CUDA. Asking changes nothing.
bool CudaIsInitialised(const std::string& driver = "libcuda.so.1");

}  // namespace lockstep::internal::inline runif

#endif  // LOCKSTEP_RUNIF_INTERNAL_GPU_PROBE_H_
