// The worlds that several suites run in.

#ifndef LOCKSTEP_SUITES_MODELS_WORLDS_H_
#define LOCKSTEP_SUITES_MODELS_WORLDS_H_

#include <vector>

#include "lockstep/lockstep.h"

namespace lockstep {

// Returns a world with three backends: Gloo on the CPU, NCCL with a GPU for
// each rank, and Gloo with one GPU for all.
template <typename... Sizes>
World Everywhere(Sizes... sizes) {
  return World(sizes...).Backends(Backend::kGloo, Backend::kNccl,
                                  Backend::kGlooOneGpu);
}

// Returns the backends that behave as NCCL does.
inline std::vector<Backend> AnyNccl() {
  return {Backend::kNccl, Backend::kNcclOnCpu, Backend::kNcclOneGpu};
}

}  // namespace lockstep

#endif  // LOCKSTEP_SUITES_MODELS_WORLDS_H_
