// Tensors and their elements, as reports show them.

#ifndef LOCKSTEP_EXPECT_INTERNAL_TENSOR_TEXT_H_
#define LOCKSTEP_EXPECT_INTERNAL_TENSOR_TEXT_H_

#include <charconv>
#include <cstdint>
#include <string>

#include "ATen/core/Tensor.h"
#include "lockstep/groups/internal/type_text.h"

namespace lockstep::internal::inline expect {

// Returns the elements as a flat, dense CPU tensor, detached from autograd.
at::Tensor Elements(const at::Tensor& tensor);

// Converts to float64, or to complex128 if the tensor is complex.
at::Tensor Widen(const at::Tensor& tensor);

// Prints `value` with the fewest digits that tell it from its neighbours.
template <typename Real>
std::string Digits(Real value) {
  char text[48];
  return {text, std::to_chars(text, text + sizeof(text), value).ptr};
}

std::string ElementText(const at::Tensor& element);

// Prints a flat index as one index for each dimension, such as "[1, 2]".
std::string IndexText(int64_t flat_index, at::IntArrayRef sizes);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_TENSOR_TEXT_H_
