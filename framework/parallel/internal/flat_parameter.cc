#include "lockstep/parallel/internal/flat_parameter.h"

#include <algorithm>
#include <utility>

#include "ATen/ATen.h"
#include "lockstep/parallel/internal/collectives.h"
#include "torch/csrc/autograd/edge.h"
#include "torch/csrc/autograd/function.h"
#include "torch/csrc/autograd/variable.h"

namespace lockstep::internal::inline parallel {
namespace {

std::vector<int64_t> SizesOf(const NamedTensors& parameters) {
  std::vector<int64_t> sizes;
  for (const auto& [name, tensor] : parameters) sizes.push_back(tensor.numel());
  return sizes;
}

// Makes a read of freed storage throw a clear error. It does so only on
// versions of LibTorch that can remove the mark again.
template <typename Storage>
void MarkFreed(Storage& storage, bool freed) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    if (!freed) return storage.clear_data_ptr_access_error_msg_();
    storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
        "Sharded: this is a view of a parameter that has been sharded again. "
        "What a unit computes must leave it as the result of its forward");
  }
}

// The pointer types come from the standard library or from c10, depending on
// the version of LibTorch.
template <typename Weak, typename Strong>
void SetAccumulator(void (*set)(const at::Tensor&, Weak),
                    const at::Tensor& parameter, const Strong& node) {
  set(parameter, Weak(node));
}

}  // namespace

void RequireOneDtypeAndDevice(const NamedTensors& parameters) {
  for (const auto& [name, tensor] : parameters) {
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_quantized() &&
                    !tensor.is_nested() && !tensor.is_meta(),
                "Sharded: \"", name, "\" must be a dense tensor with values");
    const auto& [first_name, first] = parameters.front();
    TORCH_CHECK(
        tensor.dtype() == first.dtype() && tensor.device() == first.device(),
        "Sharded: \"", first_name, "\" is ", first.scalar_type(), " on ",
        first.device(), " and \"", name, "\" is ", tensor.scalar_type(), " on ",
        tensor.device(), ", but a unit is one tensor. Give each kind a unit");
  }
}

FlatParameter::FlatParameter(const NamedTensors& parameters, GroupPtr group,
                             bool sharded)
    : group_(std::move(group)),
      sharded_(sharded),
      own_(sharded ? group_->getRank() : 0),
      layout_(SizesOf(parameters), sharded ? group_->getSize() : 1) {
  const NoAutogradScope no_autograd;
  for (const auto& [name, tensor] : parameters) {
    members_.push_back({name, tensor, tensor.sizes().vec()});
  }
  shard_ = at::zeros(
      {layout_.shard_size()},
      members_.empty() ? at::TensorOptions() : members_[0].tensor.options());
  const std::vector<at::Tensor> pieces = PiecesOf(shard_);
  for (size_t i = 0; i < members_.size(); ++i) {
    at::Tensor& tensor = members_[i].tensor;
    pieces[i].copy_(PieceOf(i, tensor));
    if (tensor.is_view()) {
      // Forget that it is a view, or autograd would keep its whole base alive.
      const bool trained = tensor.requires_grad();
      tensor.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
      tensor.set_requires_grad(trained);
    }
    // The gradient and its accumulator still have the whole parameter's shape.
    tensor.mutable_grad().reset();
    DetachAccumulator(tensor);
  }
  PointAt(pieces);
}

void FlatParameter::AdoptReplacedData() {
  const NoAutogradScope no_autograd;
  std::vector<at::Tensor> pieces = PiecesOf(shard_);
  if (std::ranges::equal(members_, pieces,
                         [](const Member& member, const at::Tensor& piece) {
                           return member.tensor.device() == piece.device() &&
                                  member.tensor.dtype() == piece.dtype() &&
                                  member.tensor.is_set_to(piece);
                         })) {
    return;
  }
  NamedTensors named;
  for (size_t i = 0; i < members_.size(); ++i) {
    const auto& [name, tensor, shape] = members_[i];
    TORCH_CHECK(tensor.sizes() == pieces[i].sizes(), "Sharded: \"", name,
                "\" was given the shape ", tensor.sizes(),
                ", but this rank's piece of it has ", pieces[i].sizes(),
                ". Change whole parameters with Apply or SummonFullParams");
    named.emplace_back(name, tensor);
  }
  RequireOneDtypeAndDevice(named);
  shard_ = at::zeros(shard_.sizes(), members_[0].tensor.options());
  pieces = PiecesOf(shard_);
  for (size_t i = 0; i < members_.size(); ++i)
    pieces[i].copy_(members_[i].tensor);
  PointAt(pieces);
}

at::Tensor FlatParameter::NewWhole() const {
  const NoAutogradScope no_autograd;
  return at::empty({layout_.shards() * layout_.shard_size()}, shard_.options());
}

void FlatParameter::Gather(const at::Tensor& shard,
                           const at::Tensor& whole) const {
  const NoAutogradScope no_autograd;
  if (sharded_) return AllGatherFlat(whole, shard, group_);
  whole.copy_(shard);
}

std::vector<at::Tensor> FlatParameter::PartsOf(const at::Tensor& whole) const {
  const NoAutogradScope no_autograd;
  std::vector<at::Tensor> parts(members_.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const Span span = layout_.SpanOf(i);
    // variable_data() hides from autograd that the parts are views of one
    // tensor.
    parts[i] = whole.narrow(0, span.start, span.size)
                   .view(members_[i].shape)
                   .variable_data();
  }
  return parts;
}

std::vector<at::Tensor> FlatParameter::PiecesOf(const at::Tensor& shard) const {
  if (!sharded_) return PartsOf(shard);
  const NoAutogradScope no_autograd;
  std::vector<at::Tensor> pieces(members_.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Piece piece = OwnPiece(i);
    pieces[i] = shard.narrow(0, piece.in_shard, piece.size).variable_data();
  }
  return pieces;
}

at::Tensor FlatParameter::PieceOf(size_t index, const at::Tensor& part) const {
  if (!sharded_) return part.detach();
  const Piece piece = OwnPiece(index);
  return part.detach().reshape({-1}).narrow(0, piece.in_parameter, piece.size);
}

void FlatParameter::PointAt(const std::vector<at::Tensor>& tensors) const {
  namespace impl = torch::autograd::impl;
  const NoAutogradScope no_autograd;
  for (size_t i = 0; i < members_.size(); ++i) {
    const at::Tensor& member = members_[i].tensor;
    member.set_data(tensors[i].variable_data());
    impl::set_gradient_edge(member, tensors[i].is_leaf()
                                        ? torch::autograd::Edge()
                                        : impl::gradient_edge(tensors[i]));
  }
}

std::vector<at::Tensor> FlatParameter::Average(
    const std::vector<at::Tensor>& gradients) const {
  // `rows` has a row for each shard. Each row ends with one mark for each
  // member, which is nonzero if this rank has a gradient for it.
  const int64_t size = layout_.shard_size();
  const int64_t count = std::ssize(members_);
  const at::Tensor rows =
      at::zeros({layout_.shards(), size + count}, shard_.options());
  const at::Tensor marks = at::zeros({count}, at::kFloat);
  for (int64_t i = 0; i < count; ++i) {
    if (!gradients[i].defined()) continue;
    marks.data_ptr<float>()[i] = 1;
    const at::Tensor flat = gradients[i].to_dense().reshape({-1});
    for (int shard = 0; shard < layout_.shards(); ++shard) {
      const Piece piece = layout_.PieceOf(i, shard);
      if (piece.size == 0) continue;
      rows[shard]
          .narrow(0, piece.in_shard, piece.size)
          .copy_(flat.narrow(0, piece.in_parameter, piece.size));
    }
  }
  // Divide before the sum, which could otherwise overflow float16.
  rows.div_(group_->getSize());
  const bool all_here = std::ranges::all_of(gradients, &at::Tensor::defined);
  const at::Tensor tail = rows.narrow(1, size, count);
  all_here ? tail.fill_(1) : tail.copy_(marks);

  const at::Tensor sum = SumOwnRow(rows, group_);
  std::vector<at::Tensor> pieces = PiecesOf(sum);
  if (all_here) return pieces;
  const at::Tensor anywhere = sum.narrow(0, size, count).cpu().ne(0);
  for (int64_t i = 0; i < count; ++i) {
    if (!anywhere[i].item<bool>()) pieces[i].reset();
  }
  return pieces;
}

std::function<void()> DetachAccumulator(const at::Tensor& parameter) {
  namespace impl = torch::autograd::impl;
  auto node = impl::try_get_grad_accumulator(parameter);
  SetAccumulator(impl::set_grad_accumulator, parameter, decltype(node)());
  return [parameter, node] {
    SetAccumulator(impl::set_grad_accumulator, parameter, node);
  };
}

void FreeMemory(const at::Tensor& whole) {
  c10::StorageImpl& storage = *whole.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, whole.device()));
  storage.set_nbytes(0);
  MarkFreed(storage, true);
}

void RestoreMemory(const at::Tensor& whole) {
  const at::Tensor fresh = at::empty(whole.sizes(), whole.options());
  c10::StorageImpl& storage = *whole.storage().unsafeGetStorageImpl();
  MarkFreed(storage, false);
  storage.set_data_ptr_noswap(std::move(fresh.storage().mutable_data_ptr()));
  storage.set_nbytes(whole.nbytes());
}

}  // namespace lockstep::internal::inline parallel
