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
  std::vector<std::string> uuids;  // As `nvidia-smi -L` prints them.
};

// CUDA cannot be used in a fork of a process that has initialised it, so the
// driver is queried in a child process. `driver` is passed to dlopen().
Gpus ProbeGpus(const std::string& driver = "libcuda.so.1");

// Returns whether this process has initialised CUDA, without initialising it.
bool CudaIsInitialised(const std::string& driver = "libcuda.so.1");

}  // namespace lockstep::internal::inline runif

#endif  // LOCKSTEP_RUNIF_INTERNAL_GPU_PROBE_H_
