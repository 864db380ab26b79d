// Facts about ProcessGroupNCCL that both the checker and NCCL-on-CPU need.

#ifndef LOCKSTEP_GROUPS_INTERNAL_NCCL_FACTS_H_
#define LOCKSTEP_GROUPS_INTERNAL_NCCL_FACTS_H_

#include "ATen/core/Tensor.h"
#include "lockstep/check/nccl_mode.h"

namespace lockstep::internal::inline groups {

// NCCL-on-CPU derives from this, and so tells the checker its mode.
class HasNcclMode {
 public:
  virtual ~HasNcclMode() = default;
  virtual NcclMode nccl_mode() const = 0;
};

// Whether a dense tensor passes the test of its layout that some of the
// collectives make. It must be contiguous or channels-last.
inline bool NcclTakesLayout(const at::Tensor& tensor) {
  return tensor.is_contiguous(tensor.suggest_memory_format());
}

inline bool NcclTakesDtype(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBool:
    case at::kByte:
    case at::kChar:
    case at::kInt:
    case at::kLong:
    case at::kHalf:
    case at::kBFloat16:
    case at::kFloat:
    case at::kDouble:
    case at::kFloat8_e4m3fn:
    case at::kFloat8_e4m3fnuz:
    case at::kFloat8_e5m2:
    case at::kFloat8_e5m2fnuz:
      return true;
    default:
      return false;
  }
}

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_NCCL_FACTS_H_
