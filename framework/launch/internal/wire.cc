#include "lockstep/launch/internal/wire.h"

#include <optional>
#include <stdexcept>

#include "absl/log/absl_check.h"
#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/launch/internal/codec.h"

namespace lockstep::internal::inline launch {
namespace {

void CheckCanTravel(const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  const char* problem = nullptr;
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    problem = "sparse, nested or MKL-DNN";
  } else if (tensor.is_quantized()) {
    problem = "quantized";
  } else if (tensor.is_meta() || !tensor.has_storage() ||
             tensor._is_zerotensor()) {
    problem = "without data";
  }
  if (problem == nullptr) return;
  throw std::invalid_argument(
      absl::StrCat("a tensor that is ", problem,
                   " cannot travel to another process. Send dense tensors, and "
                   "build it there"));
}

}  // namespace

void Writer::Bytes(const void* data, size_t size) {
  if (size > 0) encoded_.bytes.append(static_cast<const char*>(data), size);
}

void Writer::Tensor(const CarriedTensor& carried) {
  CheckCanTravel(carried.tensor);
  const bool shared = carried.shared && may_share_;
  const auto [entry, is_new] = tensor_indices_.try_emplace(
      {carried.tensor.unsafeGetTensorImpl(), shared}, encoded_.tensors.size());
  if (is_new) encoded_.tensors.push_back({carried.tensor, shared});
  Write(*this, entry->second);
}

void Writer::Privately(absl::FunctionRef<void()> write) {
  const bool before = std::exchange(may_share_, false);
  write();
  may_share_ = before;
}

void Writer::Function(AnyFunction function) {
  Write(*this, function == nullptr ? std::nullopt
                                   : std::optional(OrThrow(RefTo(function))));
}

bool Writer::Object(const std::shared_ptr<void>& object) {
  const auto [entry, is_new] =
      object_indices_.try_emplace(object, object_indices_.size());
  Write(*this, entry->second);
  return is_new;
}

std::string_view Reader::Bytes(size_t size) {
  ABSL_CHECK_LE(size, rest_.size());
  const std::string_view bytes = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return bytes;
}

CarriedTensor Reader::Tensor() {
  return encoded_.tensors.at(Read<size_t>(*this));
}

AnyFunction Reader::Function() {
  const auto ref = Read<std::optional<CodeRef>>(*this);
  return ref ? OrThrow(Resolve(*ref)) : nullptr;
}

std::shared_ptr<void>& Reader::Object() {
  return objects_[Read<size_t>(*this)];
}

Encoded DeepCopy(Encoded encoded) {
  for (auto& [tensor, shared] : encoded.tensors) {
    shared = false;
    if (!tensor.defined()) continue;
    tensor = tensor.detach()
                 .to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false,
                     /*copy=*/true)
                 .set_requires_grad(tensor.requires_grad());
  }
  return encoded;
}

}  // namespace lockstep::internal::inline launch
