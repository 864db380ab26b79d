// Tensors that processes share.

#ifndef LOCKSTEP_LAUNCH_SHARED_TENSOR_H_
#define LOCKSTEP_LAUNCH_SHARED_TENSOR_H_

#include "ATen/core/Tensor.h"

namespace lockstep {

// Whether a launch has put the tensor's storage in shared memory, where all
// processes that have it see each other's writes. It stays there until it is
// freed or grows. This call works in any process, and does not communicate.
bool IsShared(const at::Tensor& tensor);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCH_SHARED_TENSOR_H_
