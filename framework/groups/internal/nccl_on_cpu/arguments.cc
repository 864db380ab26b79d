#include "lockstep/groups/internal/nccl_on_cpu/arguments.h"

#include "ATen/ops/view_as_real.h"
#include "lockstep/groups/internal/nccl_facts.h"
#include "lockstep/groups/internal/type_text.h"

namespace lockstep::internal::inline groups {

void RefuseAsUnsupported(std::string_view method) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "NCCL does not support ", method);
}

const at::Tensor& OnlyTensor(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "NCCL takes one tensor in a call, and got ",
              tensors.size());
  TORCH_CHECK_VALUE(tensors[0].defined(), "NCCL got an undefined tensor");
  return tensors[0];
}

const Tensors& OnlyList(const TensorLists& lists, int size) {
  TORCH_CHECK_VALUE(lists.size() == 1 && std::ssize(lists[0]) == size,
                    "NCCL takes one list with a tensor for each of the ", size,
                    " members");
  return lists[0];
}

void RequireMovable(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(IsDense(tensor), "NCCL takes only dense tensors");
  TORCH_CHECK_VALUE(tensor.is_cpu(),
                    "nccl_on_cpu takes CPU tensors, and got one on ",
                    tensor.device());
  TORCH_CHECK_TYPE(NcclTakesDtype(tensor.scalar_type()),
                   "NCCL does not support the dtype of ", TypeText(tensor));
}

void RequireNcclLayout(const at::Tensor& tensor) {
  RequireMovable(tensor);
  TORCH_CHECK_VALUE(NcclTakesLayout(tensor),
                    "Tensors must be contiguous or channels-last on NCCL, and ",
                    TypeText(tensor), " has the strides ", tensor.strides());
}

void RequireNoGaps(const at::Tensor& tensor) {
  RequireMovable(tensor);
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                    "Tensors must be non-overlapping and dense on NCCL, and ",
                    TypeText(tensor), " has the strides ", tensor.strides());
}

void RequireParts(const at::Tensor& whole, const at::Tensor& part, int parts) {
  RequireMovable(whole);
  RequireMovable(part);
  TORCH_CHECK_TYPE(whole.scalar_type() == part.scalar_type(),
                   "NCCL needs one dtype for ", TypeText(whole), " and ",
                   TypeText(part));
  TORCH_CHECK_VALUE(whole.numel() == parts * part.numel(), "NCCL needs ",
                    TypeText(whole), " to have ", parts,
                    " times the elements of ", TypeText(part));
}

void RequireMember(int64_t member, int size, std::string_view role) {
  TORCH_CHECK_VALUE(member >= 0 && member < size, "invalid ", role, " rank ",
                    member, " in an NCCL group of size ", size);
}

void RequireReducible(const at::Tensor& tensor, const c10d::ReduceOp& reduce) {
  using Op = c10d::ReduceOp;
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK(dtype != at::kFloat8_e4m3fnuz && dtype != at::kFloat8_e5m2fnuz,
              "NCCL cannot reduce ", TypeText(tensor));
  TORCH_CHECK_VALUE(reduce.op_ <= Op::MAX || reduce.op_ == Op::PREMUL_SUM,
                    "Cannot use ReduceOp.BAND, BOR or BXOR with NCCL");
  TORCH_CHECK_TYPE(reduce.op_ != Op::AVG || dtype != at::kBool,
                   "Cannot use ReduceOp.AVG with boolean inputs on NCCL");
  TORCH_CHECK_TYPE(reduce.op_ != Op::PREMUL_SUM ||
                       (at::isFloatingType(dtype) && !at::isFloat8Type(dtype)),
                   "On NCCL, PREMUL_SUM needs half, bfloat16, float or double");
  TORCH_CHECK_VALUE(reduce.op_ != Op::PREMUL_SUM || reduce.supplement_,
                    "PREMUL_SUM has no factor");
}

at::Tensor AsReal(const at::Tensor& tensor, const c10d::ReduceOp& reduce) {
  using Op = c10d::ReduceOp;
  if (!tensor.is_complex()) return tensor;
  TORCH_CHECK(reduce.op_ == Op::SUM || reduce.op_ == Op::AVG ||
                  reduce.op_ == Op::PREMUL_SUM,
              "NCCL can only sum or average complex tensors");
  return at::view_as_real(tensor);
}

}  // namespace lockstep::internal::inline groups
