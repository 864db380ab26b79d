#include "lockstep/expect/internal/parity/rounding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "ATen/ATen.h"
#include "ATen/CPUGeneratorImpl.h"
#include "ATen/Dispatch.h"
#include "lockstep/expect/internal/tensor_text.h"

namespace lockstep::internal::inline expect {
namespace {

// Differences of up to this many times the largest change that a perturbation
// made are attributed to rounding.
constexpr double kMargin = 2;
// Perturbations can widen the tolerance of a tensor's scale, and the tolerance
// that all its elements share, by at most this fraction.
constexpr double kMostOfScale = 0.25;
// A tensor smaller than this many times FloorOfModel() may be nothing but
// rounding error.
constexpr double kFloorsOfNoise = 8;

// The relative error of a sum within one kernel. Kernels add narrow dtypes in
// float32, which backends do not.
double RelativeErrorInKernels(const Reduction& reduction) {
  return 4 * std::min(EpsilonOf(reduction.dtype), EpsilonOf(at::kFloat)) *
         std::sqrt(static_cast<double>(reduction.terms));
}

// How far off a sum over the ranks may be, relative to the partial sums that
// make it up.
double RelativeError(const Reduction& reduction) {
  return RelativeErrorInKernels(reduction) +
         EpsilonOf(reduction.dtype) * std::sqrt(reduction.ranks + 2);
}

// In float16 each term may underflow in one process and not on a rank.
double Underflow(const Reduction& reduction) {
  if (reduction.dtype != at::kHalf) return 0;
  return static_cast<double>(reduction.terms) *
         std::numeric_limits<at::Half>::denorm_min();
}

}  // namespace

double EpsilonOf(at::ScalarType dtype) {
  dtype = c10::toRealValueType(dtype);
  if (!at::isFloatingType(dtype)) return 0;
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, dtype, "EXPECT_PARITY", [] {
        return static_cast<double>(std::numeric_limits<scalar_t>::epsilon());
      });
}

bool IsNarrow(at::ScalarType dtype) {
  return EpsilonOf(dtype) > EpsilonOf(at::kFloat);
}

double Largest(const at::Tensor& row) {
  return row.numel() == 0 ? 0 : row.abs().max().item<double>();
}

bool HasDigitsOf16Bits(const at::Tensor& row, int ranks) {
  // float16 has 11 bits, and a sum of a few such numbers has some more.
  constexpr double kSteps = 1 << 17;
  // The most that a division in float32 can have changed, in those steps.
  constexpr double kSlack = 0.02;
  const at::Tensor sizes = row.abs().masked_select(row.ne(0));
  return std::ranges::any_of(std::array{1, ranks}, [&](int factor) {
    const at::Tensor steps = std::get<0>((sizes * factor).frexp()) * kSteps;
    const at::Tensor whole = (steps - steps.round()).abs().le(kSlack);
    return 2 * whole.sum().item<int64_t>() > sizes.numel();
  });
}

Expectation ExpectSums(const at::Tensor& values, const Reduction& reduction,
                       double floor) {
  const double relative_error = RelativeError(reduction);
  const double allowed = relative_error * Largest(values) + floor;
  return {
      .values = values,
      .allowed = at::full({1}, allowed, at::kDouble).expand(values.sizes()),
      .allowed_factor = relative_error + floor / values.norm().item<double>(),
      .allowed_between_ranks = allowed};
}

double FloorOfModel(double largest_gradient, const Reduction& reduction) {
  return largest_gradient * std::max(RelativeErrorInKernels(reduction),
                                     EpsilonOf(reduction.dtype) / 2);
}

Expectation ExpectUpdate(const at::Tensor& before, const at::Tensor& after,
                         at::ScalarType dtype) {
  const double epsilon = EpsilonOf(dtype);
  const at::Tensor last_bit =
      epsilon * at::maximum(before.abs(), after.abs()).log2().floor().exp2();
  // In a narrow dtype, a whole update may be only two units in the last place.
  const int bits = IsNarrow(dtype) ? 1 : 2;
  const at::Tensor change = after - before;
  // Only half the digits of the update must agree, because Adam's bias
  // corrections lose the rest.
  return {.values = change,
          .allowed = bits * last_bit + std::sqrt(epsilon) * Largest(change)};
}

std::vector<at::Tensor> Perturbed(std::vector<at::Tensor> tensors,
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

std::vector<at::Tensor> PartRepeated(std::vector<at::Tensor> batch, int parts,
                                     int probe) {
  for (at::Tensor& tensor : batch) {
    if (!tensor.defined() || tensor.dim() == 0 || tensor.size(0) == 0 ||
        tensor.layout() != at::kStrided)
      continue;
    const int64_t rows = tensor.size(0);
    const int64_t count = std::min<int64_t>(parts, rows);
    const int64_t part = probe % 2 == 0 ? 0 : count - 1;
    const at::Tensor all = at::arange(rows, tensor.device());
    const at::Tensor own = probe < 2 ? all.tensor_split(count)[part]
                                     : all.slice(0, part, rows, count);
    tensor = tensor.detach()
                 .index_select(0, own.take(all % own.numel()))
                 .set_requires_grad(tensor.requires_grad());
  }
  return batch;
}

Noise::Noise(at::Tensor values, const Reduction& reduction,
             double floor_of_model)
    : values_(std::move(values)),
      reduction_(reduction),
      floor_of_model_(floor_of_model),
      of_elements_(at::zeros(values_.sizes(), at::kDouble)) {}

void Noise::ObservePart(const at::Tensor& values) {
  if (values.isfinite().all().item<bool>())
    largest_part_ = std::max(largest_part_, Largest(values));
}

void Noise::ObservePerturbed(const at::Tensor& values) {
  if (!values.isfinite().all().item<bool>()) return;
  of_elements_ = at::maximum(of_elements_, (values - values_).abs());
  // If a perturbation makes an all-zero tensor nonzero, it has no stable scale.
  const double factor =
      BestFactor(values, values_).value_or(Largest(values) > 0 ? 0 : 1);
  of_factor_ = std::max(of_factor_, std::abs(factor - 1));
}

Expectation Noise::Widened() const {
  if (values_.numel() == 0) return ExpectSums(values_, reduction_);
  const double largest = Largest(values_);
  const double of_noise = kFloorsOfNoise * floor_of_model_;
  // A tensor is pure noise if it is tiny and has no stable scale, like the
  // gradient of a bias before a normalisation. A tensor that is tiny but stable
  // gets a tolerance relative to its own size.
  const bool is_noise = largest < of_noise && of_factor_ > kMostOfScale;
  const double of_parts =
      std::min(RelativeError(reduction_) * largest_part_,
               std::max(floor_of_model_, kMostOfScale * largest));
  const double of_model =
      is_noise ? floor_of_model_
               : std::min(floor_of_model_, Underflow(reduction_));
  Expectation wider =
      ExpectSums(values_, reduction_, std::max(of_parts, of_model));

  // A few perturbations may happen to leave an element unchanged, so every
  // element gets at least the median tolerance.
  const double typical = kMargin * of_elements_.median().item<double>();
  const double common = std::min(typical, kMostOfScale * largest + of_noise);
  wider.allowed = wider.allowed +
                  (kMargin * of_elements_).clamp(common, largest + of_noise);
  if (is_noise) {
    wider.allowed_factor.reset();
    return wider;
  }
  *wider.allowed_factor += std::min(kMargin * of_factor_, kMostOfScale);
  wider.too_sensitive = common < typical || of_factor_ > kMostOfScale;
  return wider;
}

}  // namespace lockstep::internal::inline expect
