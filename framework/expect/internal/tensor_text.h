// Tensors and their elements, as reports show them.

#ifndef LOCKSTEP_EXPECT_INTERNAL_TENSOR_TEXT_H_
#define LOCKSTEP_EXPECT_INTERNAL_TENSOR_TEXT_H_

#include <charconv>
#include <cstdint>
#include <string>

#include "ATen/core/Tensor.h"
#include "lockstep/groups/internal/type_text.h"

namespace lockstep::internal::inline expect {

// The elements in one row on the CPU, cut off from autograd.
at::Tensor Elements(const at::Tensor& tensor);

// As float64, or complex128.
at::Tensor Widen(const at::Tensor& tensor);

// The fewest digits that tell the value from its neighbours.
template <typename Real>
std::string Digits(Real value) {
  char text[48];
  return {text, std::to_chars(text, text + sizeof(text), value).ptr};
}

std::string ElementText(const at::Tensor& element);

// "[1, 2]"
std::string IndexText(int64_t flat_index, at::IntArrayRef sizes);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_TENSOR_TEXT_H_
