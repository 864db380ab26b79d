// Collections of tensors that parity checks, sharded models and the trainer
// have in common.

#ifndef LOCKSTEP_PARALLEL_TENSOR_TYPES_H_
#define LOCKSTEP_PARALLEL_TENSOR_TYPES_H_

#include <map>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"

namespace lockstep {

// The tensors of one training step, such as inputs and targets. Their first
// dimension counts the rows.
using Batch = std::vector<at::Tensor>;

// A model's parameters and buffers, by name.
using ModelState = std::map<std::string, at::Tensor>;

}  // namespace lockstep

#endif  // LOCKSTEP_PARALLEL_TENSOR_TYPES_H_
