#include "lockstep/groups/internal/shadows.h"

#include <utility>

#include "ATen/EmptyTensor.h"
#include "ATen/native/SparseTensorUtils.h"
#include "c10/core/InferenceMode.h"
#include "lockstep/internal/base/kernel_hints.h"

namespace lockstep::internal::inline groups {
namespace {

// Whether the tensor's elements are plain bytes on the CPU, within its storage.
bool CanHaveShadow(const at::Tensor& tensor, const Region& region) {
  return IsDense(tensor) && tensor.is_cpu() && !tensor.is_quantized() &&
         tensor.storage_offset() * tensor.element_size() + region.extent() <=
             static_cast<int64_t>(tensor.storage().nbytes());
}

Buffer BufferFor(const at::Tensor& tensor, Region region, bool written) {
  // `moved` keeps the tensor alive, so that no other tensor reuses its
  // addresses.
  return {.region = std::move(region),
          .written = written,
          .on_cpu = tensor.is_cpu(),
          .moved = [tensor] { return false; }};
}

at::Tensor ShadowOf(const at::Tensor& tensor) {
  const c10::InferenceMode alike(tensor.is_inference());
  at::Tensor shadow = at::detail::empty_strided_cpu(
      tensor.sizes(), tensor.strides(), tensor.scalar_type());
  shadow._set_conj(tensor.is_conj());
  shadow._set_neg(tensor.is_neg());
  shadow.storage().unsafeGetStorageImpl()->set_resizable(false);
  // A huge page would also make the gaps of a strided tensor resident.
  if (tensor.is_non_overlapping_and_dense())
    PreferHugePages(shadow.mutable_data_ptr(), shadow.storage().nbytes());
  // This makes autograd reject a backend's copy_() just as it would without the
  // checker.
  if (tensor.requires_grad() && tensor.is_leaf()) shadow.requires_grad_();
  return shadow;
}

}  // namespace

std::optional<Region> RegionOf(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_nested()) return std::nullopt;
  if (!IsDense(tensor)) return Region(tensor.unsafeGetTensorImpl(), 1, {}, {});
  if (!tensor.has_storage() || tensor.numel() == 0) return std::nullopt;
  const auto* const data = static_cast<const char*>(tensor.storage().data());
  if (data == nullptr) return std::nullopt;
  const int64_t element = tensor.element_size();
  return Region(const_cast<char*>(data) + tensor.storage_offset() * element,
                element, tensor.sizes(), tensor.strides());
}

std::vector<Buffer> Shadows::Replace(const std::vector<Use>& uses) {
  std::vector<Buffer> buffers;
  for (const Use& use : uses) {
    const at::Tensor own = *use.tensor;
    // This gives a copy-on-write tensor its own memory, so that the result can
    // be written there.
    if (IsDense(own) && own.has_storage()) own.storage().mutable_data();
    std::optional<Region> region = RegionOf(own);
    if (!region) continue;

    // A backend gives a sparse tensor new values, and only reads the old ones.
    if (own.is_sparse()) {
      const at::Tensor values = at::sparse::get_sparse_impl(own)->values();
      if (std::optional<Region> of_values = RegionOf(values))
        buffers.push_back(BufferFor(values, *std::move(of_values), false));
    }
    Buffer& buffer =
        buffers.emplace_back(BufferFor(own, *std::move(region), use.written));
    buffer.own_part = use.own_part;
    if (!CanHaveShadow(own, buffer.region)) continue;

    const at::Tensor& shadow = *use.tensor = ShadowOf(own);
    pairs_.emplace(shadow.storage().unsafeGetStorageImpl(),
                   Pair{own, shadow, shadow.storage()});
    buffer.shadow = static_cast<char*>(shadow.mutable_data_ptr());
    buffer.moved = [storage = own.storage(), data = own.storage().data()] {
      return storage.data() != data;
    };
  }
  return buffers;
}

void Shadows::Release() const {
  for (const auto& [key, pair] : pairs_) {
    if (!pair.own.is_inference() && pair.shadow._version() > 0)
      pair.own.unsafeGetTensorImpl()->bump_version();

    // A work may use its tensors again in each wait(), as Gloo's reduce-scatter
    // does. So the shadow's storage is not emptied. It is pointed at the
    // caller's memory, which it keeps alive.
    const std::optional<Region> own = RegionOf(pair.own);
    if (!own || own->extent() != static_cast<int64_t>(pair.memory.nbytes()))
      continue;
    pair.memory.set_data_ptr_noswap(
        {own->begin(), new c10::Storage(pair.own.storage()),
         [](void* storage) { delete static_cast<c10::Storage*>(storage); },
         c10::kCPU});
  }
}

at::Tensor Shadows::Restore(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.has_storage()) return tensor;
  const auto found = pairs_.find(tensor.storage().unsafeGetStorageImpl());
  if (found == pairs_.end()) return tensor;
  const Pair& pair = found->second;
  if (tensor.is_same(pair.shadow)) return pair.own;

  const int64_t offset = pair.own.storage_offset() * pair.own.element_size();
  const at::Tensor view = tensor.new_empty({0}).set_(
      pair.own.storage(),
      offset / tensor.element_size() + tensor.storage_offset(), tensor.sizes(),
      tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

c10::IValue Shadows::Restore(const c10::IValue& value) const {
  if (pairs_.empty()) return value;
  if (value.isTensor()) return Restore(value.toTensor());
  if (!value.isList()) return value;
  const c10::List<c10::IValue> list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, Restore(list.get(i)));
  return list;
}

}  // namespace lockstep::internal::inline groups
