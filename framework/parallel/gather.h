// Gathers a tensor from every rank, with a choice of how gradients flow back.
//
//   // A contrastive loss over the whole batch of all ranks.
//   at::Tensor keys = lockstep::GatherAndConcat(
//       local_keys, lockstep::Backprop::kGlobal, group);
//   Loss(queries, keys).backward();
//
// Needs neither GoogleTest nor the harness.

#ifndef LOCKSTEP_PARALLEL_GATHER_H_
#define LOCKSTEP_PARALLEL_GATHER_H_

#include <vector>

#include "ATen/core/Tensor.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"

namespace lockstep {

enum class Backprop {
  // A rank's input gets the sum of the gradients of all ranks' losses. Backward
  // is then a collective: on every rank it must reach one of the outputs.
  kGlobal,
  // A rank's input gets the gradient of its own loss alone. Only its own output
  // has a grad_fn, and backward does not communicate.
  kLocal,
  // No output has a grad_fn.
  kNone,
};

// Returns the `tensor` of each rank of `group`, in the order of their ranks in
// it. The results are contiguous, and share memory with nothing. `tensor` is
// left as it is, and may have any strides and up to 32 dimensions.
//
// Every rank of `group` must make the call, which blocks until all have or the
// group's timeout passes. Their tensors may differ in the size of the first
// dimension, which may be 0. If they differ in other sizes or in dtype, or the
// ranks differ in `backprop` or, with kGlobal, in whether a gradient is
// required, it throws c10::Error on all ranks and the group stays usable.
std::vector<at::Tensor> GatherTensor(
    const at::Tensor& tensor, Backprop backprop,
    const c10::intrusive_ptr<c10d::ProcessGroup>& group);

// Like GatherTensor(), with the results concatenated along the first dimension.
// Scalars become a vector.
at::Tensor GatherAndConcat(const at::Tensor& tensor, Backprop backprop,
                           const c10::intrusive_ptr<c10d::ProcessGroup>& group);

}  // namespace lockstep

#endif  // LOCKSTEP_PARALLEL_GATHER_H_
