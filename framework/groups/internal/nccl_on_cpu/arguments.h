// The tests of arguments that ProcessGroupNCCL makes. Each throws the type of
// error that it does, with a message that names NCCL.

#ifndef LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_ARGUMENTS_H_
#define LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_ARGUMENTS_H_

#include <cstdint>
#include <string_view>

#include "lockstep/groups/internal/request.h"
#include "torch/csrc/distributed/c10d/Types.hpp"

namespace lockstep::internal::inline groups {

[[noreturn]] void RefuseAsUnsupported(std::string_view method);

// Returns the one tensor of a list that must have one.
const at::Tensor& OnlyTensor(const Tensors& tensors);
// Returns the one list, which must have a tensor for each of `size` members.
const Tensors& OnlyList(const TensorLists& lists, int size);

// What all calls need: a dense CPU tensor of a dtype that NCCL has.
void RequireMovable(const at::Tensor& tensor);
// These two require that too.
void RequireNcclLayout(const at::Tensor& tensor);
void RequireNoGaps(const at::Tensor& tensor);

// Requires `whole` to have the dtype of `part`, and `parts` times its elements.
void RequireParts(const at::Tensor& whole, const at::Tensor& part, int parts);
void RequireMember(int64_t member, int size, std::string_view role);
void RequireReducible(const at::Tensor& tensor, const c10d::ReduceOp& reduce);

// Views a complex tensor as a real one, if `reduce` allows that.
at::Tensor AsReal(const at::Tensor& tensor, const c10d::ReduceOp& reduce = {});

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_ARGUMENTS_H_
