#include "lockstep/expect/internal/tensor_text.h"

#include <vector>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::internal::inline expect {

at::Tensor Elements(const at::Tensor& tensor) {
  at::Tensor dense = tensor.detach();
  if (dense.is_quantized()) dense = dense.dequantize();
  if (dense.layout() != at::kStrided) dense = dense.to_dense();
  return dense.cpu().reshape({-1});
}

at::Tensor Widen(const at::Tensor& tensor) {
  return tensor.to(tensor.is_complex() ? at::kComplexDouble : at::kDouble);
}

std::string ElementText(const at::Tensor& element) {
  if (element.is_complex()) {
    return absl::StrCat("(", ElementText(at::real(element)), ", ",
                        ElementText(at::imag(element)), ")");
  }
  if (element.scalar_type() == at::kDouble) {
    return Digits(element.item<double>());
  }
  if (element.is_floating_point()) {
    return Digits(static_cast<float>(Widen(element).item<double>()));
  }
  if (element.scalar_type() == at::kUInt64) {
    return absl::StrCat(element.item().toUInt64());
  }
  return absl::StrCat(element.item().toLong());
}

std::string IndexText(int64_t flat_index, at::IntArrayRef sizes) {
  std::vector<int64_t> index(sizes.size());
  for (size_t dim = sizes.size(); dim-- > 0; flat_index /= sizes[dim]) {
    index[dim] = flat_index % sizes[dim];
  }
  return absl::StrCat("[", absl::StrJoin(index, ", "), "]");
}

}  // namespace lockstep::internal::inline expect
