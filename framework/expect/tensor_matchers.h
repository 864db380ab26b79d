// gMock matchers for tensors. They never communicate, and work in any process,
// so also in plain tests.
//
//   EXPECT_THAT(output, lockstep::TensorNear(expected));
//   EXPECT_THAT(output, lockstep::TensorNear(expected, {.atol = 1e-2}));
//   EXPECT_THAT(labels, lockstep::TensorEq(at::arange(4)));
//
// Shape and dtype must be the same: nothing is broadcast or promoted. Device,
// strides and requires_grad may differ. A matcher keeps a copy of `expected`.

#ifndef LOCKSTEP_EXPECT_TENSOR_MATCHERS_H_
#define LOCKSTEP_EXPECT_TENSOR_MATCHERS_H_

#include <concepts>
#include <optional>
#include <ostream>

#include "ATen/core/Tensor.h"
#include "gtest/gtest.h"

namespace lockstep {

// Elements are near if |actual - expected| <= atol + rtol * |expected|. What is
// left unset has the dtype's default, as in torch.testing.assert_close:
//
//                        rtol     atol
//   float16, complex32   1e-3     1e-5
//   bfloat16             1.6e-2   1e-5
//   float32, complex64   1.3e-6   1e-5
//   float64, complex128  1e-7     1e-7
//   all others           0        0
struct Tolerance {
  std::optional<double> rtol = std::nullopt;
  std::optional<double> atol = std::nullopt;
  bool equal_nan = false;
};

// Throws if `expected` is undefined, or a tolerance is negative or not finite.
testing::Matcher<const at::Tensor&> TensorNear(const at::Tensor& expected,
                                               const Tolerance& tolerance = {});

// Like TensorNear(), with no tolerance at all.
testing::Matcher<const at::Tensor&> TensorEq(const at::Tensor& expected);

namespace internal::inline expect {
void PrintTensor(const at::Tensor& tensor, std::ostream& out);
}  // namespace internal::inline expect

}  // namespace lockstep

namespace at {

// Has GoogleTest print a tensor's dtype, shape and first elements, where it
// would print them all. A PrintTo of your own wins over this template.
template <std::same_as<Tensor> T>
void PrintTo(const T& tensor, std::ostream* out) {
  lockstep::internal::PrintTensor(tensor, *out);
}

}  // namespace at

#endif  // LOCKSTEP_EXPECT_TENSOR_MATCHERS_H_
