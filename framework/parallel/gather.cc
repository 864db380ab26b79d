#include "lockstep/parallel/gather.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>

#include "ATen/ATen.h"
#include "lockstep/parallel/internal/replicas.h"
#include "torch/csrc/autograd/custom_function.h"

namespace lockstep {
namespace {

using internal::GroupPtr;
using Shape = std::vector<int64_t>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int64_t kMaxDims = 32;

// Describes a rank's tensor. The ranks exchange these first, because Gloo would
// mix up, or abort on, tensors that do not agree.
struct TensorInfo {
  int64_t dtype;
  int64_t backprop;
  int64_t needs_backward;  // Whether it will take part in the backward pass.
  int64_t dims;
  int64_t sizes[kMaxDims];

  Shape shape() const { return {sizes, sizes + std::min(dims, kMaxDims)}; }
};

std::string Describe(const TensorInfo& info) {
  return c10::str(
      c10::getDtypeNames(static_cast<at::ScalarType>(info.dtype)).first,
      at::IntArrayRef(info.shape()));
}

// The backend sees only bytes, so every dtype works on every backend.
at::Tensor ViewAsBytes(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1}).view(at::kByte);
}

// Gathers `input`, which must be contiguous and have one size on all ranks.
std::vector<at::Tensor> GatherSameSize(const at::Tensor& input,
                                       const GroupPtr& group) {
  std::vector<at::Tensor> outputs(group->getSize());
  for (at::Tensor& output : outputs) {
    output = at::empty(input.sizes(), input.options());
  }
  if (input.numel() == 0) return outputs;
  std::vector<at::Tensor> sent = {ViewAsBytes(input)};
  std::vector<std::vector<at::Tensor>> received(1);
  std::ranges::transform(outputs, std::back_inserter(received[0]), ViewAsBytes);
  group->allgather(received, sent)->wait();
  return outputs;
}

void CheckAgreement(const TensorInfo& first, const TensorInfo& other,
                    size_t rank) {
  TORCH_CHECK(other.dims <= kMaxDims, "GatherTensor: rank ", rank, " gave ",
              other.dims, " dimensions, and the limit is ", kMaxDims);
  TORCH_CHECK(
      other.dtype == first.dtype && other.dims == first.dims &&
          std::equal(other.sizes + 1, other.sizes + kMaxDims, first.sizes + 1),
      "GatherTensor: rank 0 gave ", Describe(first), " and rank ", rank,
      " gave ", Describe(other), ". Only the first dimension may differ");
  TORCH_CHECK(other.backprop == first.backprop, "GatherTensor: ranks 0 and ",
              rank, " asked for different kinds of Backprop");
  TORCH_CHECK(other.needs_backward == first.needs_backward,
              "GatherTensor: a gradient is required on rank ",
              first.needs_backward != 0 ? 0 : rank, " but not on rank ",
              first.needs_backward != 0 ? rank : 0,
              ", so a backward pass with Backprop::kGlobal would hang");
}

// Returns each rank's number of rows. A scalar counts as one.
Shape AgreeOnRows(const at::Tensor& tensor, Backprop backprop,
                  const GroupPtr& group) {
  TensorInfo own{.dtype = static_cast<int64_t>(tensor.scalar_type()),
                 .backprop = static_cast<int64_t>(backprop),
                 .needs_backward = backprop == Backprop::kGlobal &&
                                   tensor.requires_grad() &&
                                   at::GradMode::is_enabled(),
                 .dims = tensor.dim(),
                 .sizes = {1}};
  std::copy_n(tensor.sizes().begin(), std::min(own.dims, kMaxDims), own.sizes);
  const at::Tensor bytes = at::from_blob(&own, {sizeof(own)}, at::kByte);
  const at::Tensor all =
      at::cat(GatherSameSize(bytes.to(tensor.device(), at::kByte,
                                      /*non_blocking=*/false, /*copy=*/true),
                             group))
          .cpu();

  std::vector<TensorInfo> infos(group->getSize());
  std::memcpy(infos.data(), all.const_data_ptr(), all.nbytes());
  Shape rows(infos.size());
  for (size_t rank = 0; rank < infos.size(); ++rank) {
    CheckAgreement(infos[0], infos[rank], rank);
    rows[rank] = infos[rank].sizes[0];
  }
  return rows;
}

// Gathers the values alone, without autograd. Each rank pads its tensor to the
// largest number of rows.
std::vector<at::Tensor> GatherValues(const at::Tensor& tensor,
                                     const Shape& rows, const GroupPtr& group) {
  Shape shape = tensor.sizes().vec();
  if (!shape.empty()) shape[0] = std::ranges::max(rows);
  const at::Tensor padded = at::zeros(shape, tensor.options());
  (shape.empty() ? padded : padded.narrow(0, 0, tensor.size(0)))
      .copy_(tensor.detach());

  std::vector<at::Tensor> outputs = GatherSameSize(padded, group);
  for (size_t rank = 0; rank < outputs.size(); ++rank) {
    if (shape.empty() || rows[rank] == shape[0]) continue;
    outputs[rank] = outputs[rank].narrow(0, 0, rows[rank]).clone();
  }
  return outputs;
}

at::Tensor Concat(const std::vector<at::Tensor>& parts) {
  return parts.front().dim() == 0 ? at::stack(parts) : at::cat(parts);
}

void SaveGroup(AutogradContext* context, const GroupPtr& group) {
  context->saved_data["group"] = c10::IValue::make_capsule(group);
}

GroupPtr SavedGroup(AutogradContext* context) {
  return c10::static_intrusive_pointer_cast<c10d::ProcessGroup>(
      context->saved_data["group"].toCapsule());
}

// The sum over ranks is its own adjoint, so gradients of any order are right.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& tensor,
                            const GroupPtr& group) {
    SaveGroup(context, group);
    // Backends reduce memory as it lies, so all ranks need one layout.
    at::Tensor sum = tensor.clone(at::MemoryFormat::Contiguous);
    std::vector<at::Tensor> buffers = {sum.is_complex() ? at::view_as_real(sum)
                                                        : sum};
    if (sum.numel() > 0) group->allreduce(buffers)->wait();
    return sum;
  }

  static variable_list backward(AutogradContext* context,
                                const variable_list& gradients) {
    return {apply(gradients[0], SavedGroup(context)), at::Tensor()};
  }
};

struct GlobalGather : torch::autograd::Function<GlobalGather> {
  static variable_list forward(AutogradContext* context,
                               const at::Tensor& tensor, const Shape& rows,
                               const GroupPtr& group) {
    SaveGroup(context, group);
    context->saved_data["rows"] = rows;
    return GatherValues(tensor, rows, group);
  }

  // Outputs that the loss did not use arrive as zeros.
  static variable_list backward(AutogradContext* context,
                                const variable_list& gradients) {
    const GroupPtr group = SavedGroup(context);
    const Shape rows = context->saved_data["rows"].toIntVector();
    const int rank = group->getRank();
    const int64_t first_row =
        std::accumulate(rows.begin(), rows.begin() + rank, int64_t{0});
    // The copy keeps the input's gradient from holding on to all ranks' rows.
    return {SumOverRanks::apply(Concat(gradients), group)
                .narrow(0, first_row, rows[rank])
                .reshape(gradients[rank].sizes())
                .clone(),
            at::Tensor(), at::Tensor()};
  }
};

}  // namespace

std::vector<at::Tensor> GatherTensor(const at::Tensor& tensor,
                                     Backprop backprop, const GroupPtr& group) {
  TORCH_CHECK(group, "GatherTensor: the group is null. Is this rank in it?");
  TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided &&
                  !tensor.is_quantized() && !tensor.is_nested(),
              "GatherTensor: the tensor must be defined and dense");
  const Shape rows = AgreeOnRows(tensor, backprop, group);
  if (backprop == Backprop::kGlobal) {
    return GlobalGather::apply(tensor, rows, group);
  }
  std::vector<at::Tensor> outputs = GatherValues(tensor, rows, group);
  if (backprop == Backprop::kLocal) {
    outputs[group->getRank()] = tensor.clone(at::MemoryFormat::Contiguous);
  }
  return outputs;
}

at::Tensor GatherAndConcat(const at::Tensor& tensor, Backprop backprop,
                           const GroupPtr& group) {
  return Concat(GatherTensor(tensor, backprop, group));
}

}  // namespace lockstep
