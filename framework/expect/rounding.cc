#include "lockstep/expect/rounding.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "ATen/ATen.h"
#include "ATen/CPUGeneratorImpl.h"
#include "ATen/Dispatch.h"
#include "lockstep/expect/tensor_text.h"

namespace lockstep::internal {
namespace {

// How many times the largest change that a nudge made is put down to rounding.
constexpr double kMargin = 2;
// The most that nudges add to a tensor's scale, and to all of its elements.
constexpr double kMostOfScale = 0.25;
// A tensor within so many times its floor may be nothing but rounding.
constexpr double kFloorsOfNoise = 8;

}  // namespace

double EpsilonOf(at::ScalarType dtype) {
  dtype = c10::toRealValueType(dtype);
  if (!at::isFloatingType(dtype)) return 0;
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, dtype, "EXPECT_PARITY", [] {
        return static_cast<double>(std::numeric_limits<scalar_t>::epsilon());
      });
}

double Largest(const at::Tensor& row) {
  return row.numel() == 0 ? 0 : row.abs().max().item<double>();
}

Expectation ExpectSums(const at::Tensor& values, double scale,
                       const Reduction& reduction) {
  const double epsilon = EpsilonOf(reduction.dtype);
  // Kernels add narrow dtypes up in float32. Backends do not.
  const double in_kernels = 4 * std::min(epsilon, EpsilonOf(at::kFloat)) *
                            std::sqrt(static_cast<double>(reduction.terms));
  const double relative = in_kernels + epsilon * std::sqrt(reduction.ranks + 2);
  const double floor = scale * std::max(in_kernels, epsilon / 2);
  const double allowed = relative * Largest(values) + floor;
  return {.values = values,
          .allowed = at::full({1}, allowed, at::kDouble).expand(values.sizes()),
          .allowed_factor = relative + floor / values.norm().item<double>(),
          .allowed_between_ranks = allowed,
          .floor = floor};
}

Expectation ExpectUpdate(const at::Tensor& before, const at::Tensor& after,
                         at::ScalarType dtype) {
  const double epsilon = EpsilonOf(dtype);
  const at::Tensor last_bit =
      epsilon * at::maximum(before.abs(), after.abs()).log2().floor().exp2();
  // In a narrow dtype a whole step may be no more than two last bits.
  const int bits = epsilon > EpsilonOf(at::kFloat) ? 1 : 2;
  const at::Tensor change = after - before;
  // Half the digits of the step: Adam's corrections lose the rest.
  return {.values = change,
          .allowed = bits * last_bit + std::sqrt(epsilon) * Largest(change)};
}

std::vector<at::Tensor> Nudged(std::vector<at::Tensor> tensors,
                               at::ScalarType precision, int probe,
                               bool of_batch) {
  at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(
      probe / 2 * 2 + (of_batch ? 1 : 0));
  const double step = EpsilonOf(precision) / (probe % 2 == 0 ? 2 : -2);
  for (at::Tensor& tensor : tensors) {
    if (!tensor.defined() || EpsilonOf(tensor.scalar_type()) == 0 ||
        tensor.layout() != at::kStrided)
      continue;
    const at::Tensor wide = Widen(tensor.detach());
    at::Tensor signs =
        (2 * at::randint(2, tensor.sizes(), generator, at::kDouble) - 1)
            .to(tensor.device());
    if (of_batch && !wide.is_complex()) signs = signs * wide.ne(wide.round());
    tensor = at::where(wide.isfinite(), wide + wide * signs * step, wide)
                 .to(tensor.scalar_type())
                 .set_requires_grad(tensor.requires_grad());
  }
  return tensors;
}

Noise::Noise(Expectation expectation)
    : expectation_(std::move(expectation)),
      of_elements_(at::zeros(expectation_.values.sizes(), at::kDouble)) {}

void Noise::Observe(const at::Tensor& values) {
  if (!values.isfinite().all().item<bool>()) return;
  of_elements_ =
      at::maximum(of_elements_, (values - expectation_.values).abs());
  of_factor_ = std::max(
      of_factor_,
      std::abs(BestFactor(values, expectation_.values).value_or(1) - 1));
}

Expectation Noise::Widened() const {
  Expectation wider = expectation_;
  if (wider.values.numel() == 0) return wider;
  const double largest = Largest(wider.values);
  const double of_noise = kFloorsOfNoise * wider.floor;
  // A few nudges may happen to leave an element alone, so none gets less than
  // most.
  const double typical = kMargin * of_elements_.median().item<double>();
  const double common = std::min(typical, kMostOfScale * largest + of_noise);
  wider.allowed = wider.allowed +
                  (kMargin * of_elements_).clamp(common, largest + of_noise);
  if (largest < of_noise && of_factor_ > kMostOfScale) {
    wider.allowed_factor.reset();
    return wider;
  }
  *wider.allowed_factor += std::min(kMargin * of_factor_, kMostOfScale);
  wider.too_sensitive = common < typical || of_factor_ > kMostOfScale;
  return wider;
}

}  // namespace lockstep::internal
