// GCC misreads the optional device guard in Future::setError().
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "lockstep/groups/internal/injected.h"

#include "ATen/core/ivalue.h"
#include "ATen/core/jit_type.h"
#include "ATen/ops/from_blob.h"
#include "absl/strings/str_cat.h"

namespace lockstep::internal::inline groups {
namespace {

class Failed final : public c10d::Work {
 public:
  explicit Failed(const std::exception_ptr& error) {
    finish(error);
    future_->setError(error);
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return future_;
  }

 private:
  const c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
};

}  // namespace

std::exception_ptr InjectedError(std::string_view op) {
  return std::make_exception_ptr(c10::DistBackendError(
      {__func__, __FILE__, __LINE__},
      absl::StrCat(op, " failed by a fault that the test injected")));
}

c10::intrusive_ptr<c10d::Work> FailedWork(const std::exception_ptr& error) {
  return c10::make_intrusive<Failed>(error);
}

const Use* PayloadOf(const Request& request) {
  const Use* found = nullptr;
  for (const Use& use : request.uses) {
    if (!IsDense(*use.tensor) || use.tensor->numel() == 0) continue;
    if (found == nullptr || (use.written && !found->written)) found = &use;
  }
  return found;
}

void FlipABit(const at::Tensor& tensor, uint64_t seed) {
  int64_t offset = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    offset +=
        static_cast<int64_t>(seed % tensor.size(dim)) * tensor.stride(dim);
    seed /= tensor.size(dim);
  }
  // On a little-endian machine the last byte is the most significant. In a
  // float, bit 0x40 of it is the top bit of the exponent.
  char* const byte = static_cast<char*>(tensor.data_ptr()) +
                     (offset + 1) * tensor.element_size() - 1;
  at::from_blob(byte, {1}, at::TensorOptions(tensor.device()).dtype(at::kByte))
      .bitwise_xor_(tensor.scalar_type() == at::kBool ? 0x01 : 0x40);
}

}  // namespace lockstep::internal::inline groups
