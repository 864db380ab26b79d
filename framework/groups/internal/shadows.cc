#include "lockstep/groups/internal/shadows.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "ATen/EmptyTensor.h"
#include "c10/core/InferenceMode.h"
#include "lockstep/process/kernel_hints.h"

namespace lockstep::internal {
namespace {

// Nothing unless its elements are just bytes on the CPU, each in its own place.
std::optional<Region> RegionOf(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() ||
      tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_quantized() || tensor.is_conj() || tensor.is_neg() ||
      !tensor.has_storage() || tensor.storage().data() == nullptr) {
    return std::nullopt;
  }
  const int64_t element = tensor.element_size();
  Region region(tensor.mutable_data_ptr(), element, tensor.sizes(),
                tensor.strides());
  if (region.extent() == 0 || region.extent() < tensor.numel() * element ||
      tensor.storage_offset() * element + region.extent() >
          static_cast<int64_t>(tensor.storage().nbytes())) {
    return std::nullopt;
  }
  return region;
}

at::Tensor ShadowOf(const at::Tensor& tensor) {
  const c10::InferenceMode alike(tensor.is_inference());
  at::Tensor shadow = at::detail::empty_strided_cpu(
      tensor.sizes(), tensor.strides(), tensor.scalar_type());
  shadow.storage().unsafeGetStorageImpl()->set_resizable(false);
  // With gaps, a huge page would make them resident too.
  if (tensor.is_non_overlapping_and_dense())
    PreferHugePages(shadow.mutable_data_ptr(), shadow.storage().nbytes());
  // So that autograd objects to a backend's copy_() as it would without us.
  if (tensor.requires_grad() && tensor.is_leaf()) shadow.requires_grad_();
  return shadow;
}

// A checksum misses a write that changes nothing. The version counter has it,
// but all views of a storage share that, so it speaks only for a whole one.
std::function<Buffer::Change()> ChangeOf(const at::Tensor& tensor) {
  const bool counted =
      !tensor.is_inference() && tensor.nbytes() == tensor.storage().nbytes();
  return [tensor, storage = tensor.storage(), data = tensor.storage().data(),
          sizes = at::DimVector(tensor.sizes()),
          strides = at::DimVector(tensor.strides()),
          version = counted ? tensor._version() : -1] {
    if (storage.data() != data) return Buffer::Change::kMoved;
    // The counter also goes up for unsqueeze_() and the like.
    const bool written = version >= 0 && tensor._version() != version &&
                         tensor.storage().is_alias_of(storage) &&
                         tensor.sizes().equals(sizes) &&
                         tensor.strides().equals(strides);
    return written ? Buffer::Change::kWritten : Buffer::Change::kNone;
  };
}

}  // namespace

std::vector<Buffer> Shadows::Replace(const std::vector<Use>& uses) {
  std::vector<Buffer> buffers;
  for (const Use& use : uses) {
    const at::Tensor own = *use.tensor;
    std::optional<Region> region = RegionOf(own);
    if (!region) continue;
    *use.tensor = ShadowOf(own);
    pairs_.push_back({own, *use.tensor, use.tensor->storage()});
    buffers.push_back(
        {.region = *std::move(region),
         .written = use.written,
         .takes_filler = own.scalar_type() != at::kBool,
         .shadow = static_cast<char*>(use.tensor->mutable_data_ptr()),
         .change = ChangeOf(own),
         .own_part = use.own_part});
  }
  return buffers;
}

void Shadows::PassOnVersions() const {
  for (const Pair& pair : pairs_) {
    if (!pair.own.is_inference() && pair.shadow._version() > 0) {
      pair.own.unsafeGetTensorImpl()->bump_version();
    }
  }
}

at::Tensor Shadows::Restore(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.has_storage()) return tensor;
  const auto pair = std::ranges::find_if(pairs_, [&](const Pair& each) {
    return each.memory.is_alias_of(tensor.storage());
  });
  if (pair == pairs_.end()) return tensor;
  if (tensor.is_same(pair->shadow)) return pair->own;
  const int64_t offset = pair->own.storage_offset() * pair->own.element_size();
  return tensor.new_empty({0}).set_(
      pair->own.storage(),
      offset / tensor.element_size() + tensor.storage_offset(), tensor.sizes(),
      tensor.strides());
}

c10::IValue Shadows::Restore(const c10::IValue& value) const {
  if (value.isTensor()) return Restore(value.toTensor());
  if (!value.isList()) return value;
  const c10::List<c10::IValue> list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, Restore(list.get(i)));
  return list;
}

}  // namespace lockstep::internal
