// Adds LibTorch's version and build features to the description of this
// machine, before main() runs.

#include "lockstep/runif/machine.h"
#include "torch/version.h"

namespace lockstep::internal::inline expect {
namespace {

[[maybe_unused]] const bool kRegistered = [] {
  Machine& facts = KnownFacts();
  facts.libtorch = {TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR,
                    TORCH_VERSION_PATCH};
#ifdef LOCKSTEP_TORCH_HAS_CUDA
  facts.features.insert(Feature::kCuda);
#endif
#ifdef USE_DISTRIBUTED
  facts.features.insert(Feature::kDistributed);
#endif
#ifdef USE_C10D_GLOO
  facts.features.insert(Feature::kGloo);
#endif
#ifdef USE_C10D_NCCL
  facts.features.insert(Feature::kNccl);
#endif
#ifdef USE_RPC
  facts.features.insert(Feature::kRpc);
#endif
  return true;
}();

}  // namespace
}  // namespace lockstep::internal::inline expect
