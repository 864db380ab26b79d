#include "lockstep/expect/internal/parity/output_reference.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <random>
#include <string>
#include <utility>

#include "ATen/ATen.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "c10/core/GradMode.h"
#include "c10/core/InferenceMode.h"
#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/expect/internal/leaves.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/expect/internal/tensor_text.h"
#include "lockstep/groups/internal/error_text.h"
#include "lockstep/parallel/internal/module_walk.h"

namespace lockstep::internal::inline expect {
namespace {

constexpr int kOutputProbes = 24;
// A rank rounds its partial results, and so does each step of a collective. One
// process rounds only the total, so its error counts this many times.
constexpr double kRoundingsOnRanks = 3;
// The largest change in all probes is about this many times the noise.
constexpr double kLargestOfProbes = 3;

// Quantized weights in float8 are exact, as integers are. They keep their dtype
// and their bits, and the reference converts them.
double EpsilonOfInput(const at::Tensor& value) {
  return !value.defined() || at::isFloat8Type(value.scalar_type())
             ? 0
             : EpsilonOf(value.scalar_type());
}

std::vector<at::Tensor> InFloat64(std::vector<at::Tensor> values) {
  for (at::Tensor& value : values) {
    if (EpsilonOfInput(value) > 0) value = Widen(value);
  }
  return values;
}

at::Tensor FiniteOrZero(const at::Tensor& sizes) {
  return sizes.nan_to_num(0, 0, 0);
}

// Raises each of `sizes` to what is typical of its row, as an element's own
// samples may be small by chance. A few huge ones, as of a mask or of a token
// that has gone to another expert, must not raise the rest. So the typical size
// is the root mean square, after each size is cut to a multiple of the lower
// quartile of those that are not zero. Short rows are taken together.
at::Tensor Pooled(const at::Tensor& sizes) {
  constexpr int64_t kShortestRow = 16;
  constexpr double kQuartilesKept = 16;
  if (sizes.numel() == 0) return sizes;
  const bool by_row = sizes.dim() > 0 && sizes.size(-1) >= kShortestRow;
  const at::Tensor rows =
      sizes.reshape({-1, by_row ? sizes.size(-1) : sizes.numel()});
  const at::Tensor zeros = rows.eq(0).sum(1, /*keepdim=*/true);
  const at::Tensor place = (zeros + (rows.size(1) - zeros).div(4, "floor"))
                               .clamp_max(rows.size(1) - 1);
  const at::Tensor quartile = std::get<0>(rows.sort(1)).gather(1, place);
  const at::Tensor typical = at::minimum(rows, kQuartilesKept * quartile)
                                 .square()
                                 .mean(1, /*keepdim=*/true)
                                 .sqrt();
  return at::maximum(rows, typical).view(sizes.sizes());
}

// A tensor of whole numbers may hold labels or a mask, which must stay as they
// are.
bool MayBePerturbed(const at::Tensor& value) {
  if (EpsilonOfInput(value) == 0 || value.layout() != at::kStrided)
    return false;
  return value.is_complex() || !Widen(value).equal(Widen(value).round());
}

// Moves all elements of each of `count` slices by their last bit, away from
// zero or toward it. That changes a total as rounding the ranks' partial sums
// does, even if those are large and cancel.
at::Tensor PerturbedBySlices(const at::Tensor& value, int64_t dim, int count,
                             at::ScalarType precision, int seed) {
  std::mt19937_64 random(seed);
  const at::Tensor wide = Widen(value).clone();
  for (const at::Tensor& slice : wide.tensor_split(count, dim))
    slice.mul_(1 + EpsilonOf(precision) / (random() % 2 == 0 ? 2 : -2));
  return wide.to(value.scalar_type());
}

}  // namespace

std::string NameOfOutput(size_t index, size_t count) {
  return count == 1 ? "the output" : absl::StrCat("output ", index);
}

OutputReference::OutputReference(const Batch& inputs,
                                 const ReferenceFunction& function,
                                 const OutputParityOptions& options)
    : inputs_(inputs), function_(function), options_(options), values_(inputs) {
  for (size_t i = 0; i < inputs.size(); ++i)
    named_.emplace_back(absl::StrCat("inputs[", i, "]"), inputs[i]);
  if (options.model) {
    for (const Slot& slot : SlotsOf(*options.model)) {
      weights_.push_back(slot.tensor);
      named_.emplace_back(Quoted(slot.name), slot.tensor);
    }
  }
  values_.insert(values_.end(), weights_.begin(), weights_.end());
  for (at::Tensor& value : values_) {
    if (value.defined()) value = value.detach();
  }
}

std::vector<at::Tensor> OutputReference::Compute(
    const std::vector<at::Tensor>& values) const {
  const c10::NoGradGuard no_grad;
  // The reference gets copies, as it may change its inputs and buffers.
  Batch inputs;
  for (size_t i = 0; i < inputs_.size(); ++i)
    inputs.push_back(values[i].defined() ? values[i].clone() : values[i]);
  std::vector<at::Tensor> originals;
  const absl::Cleanup restore = [&] {
    for (size_t i = 0; i < originals.size(); ++i) {
      const c10::InferenceMode mode(weights_[i].is_inference());
      weights_[i].set_data(originals[i]);
    }
  };
  for (size_t i = 0; i < weights_.size(); ++i) {
    const c10::InferenceMode mode(weights_[i].is_inference());
    originals.push_back(weights_[i].variable_data());
    weights_[i].set_data(values[inputs_.size() + i].clone());
  }
  std::vector<at::Tensor> results = function_(inputs).tensors;
  for (at::Tensor& result : results) {
    TORCH_CHECK(
        result.defined(),
        "EXPECT_OUTPUT_PARITY: the reference has returned an undefined tensor");
    result = Elements(result).view(result.sizes()).clone();
  }
  return results;
}

at::ScalarType OutputReference::PrecisionOf(at::ScalarType dtype) const {
  return std::ranges::max(dtype, options_.precision.value_or(dtype), {},
                          EpsilonOf);
}

// Kernels add narrow dtypes in float32, where their order does not matter.
double OutputReference::OrderFactor(at::ScalarType dtype) const {
  if (IsNarrow(dtype)) return 1;
  int64_t terms = 1;
  for (const at::Tensor& value : values_) {
    for (int64_t dim = 0; value.defined() && dim < value.dim(); ++dim)
      terms = std::max(terms, value.size(dim));
  }
  return 2 * std::sqrt(static_cast<double>(terms));
}

CheckResult OutputReference::Run() {
  const std::vector<at::Tensor> plain = Compute(values_);
  const std::vector<at::Tensor> again = Compute(values_);
  std::vector<at::Tensor> exact;
  try {
    exact = Compute(InFloat64(values_));
  } catch (const RefusedCall&) {
    throw;
  } catch (const std::exception& error) {
    return Finding{
        Kind::kError, "the reference does not run in float64",
        absl::StrCat(
            "It threw: ", MessageWithoutStack(error),
            "\nAll its weights must be among the inputs, or in "
            "OutputParityOptions::model, so that they can be converted.")};
  }
  if (CheckResult unusable = TakeResults(plain, again, exact)) return unusable;
  const bool only_integers = std::ranges::all_of(
      outputs_, [](const ReferenceOutput& each) { return each.epsilon == 0; });
  const bool is_constant =
      only_integers || std::ranges::none_of(values_, MayBePerturbed)
          ? GivesWithoutInputs(plain)
          : !follows_dtype_ && IgnoresItsInputs(plain);
  if (!is_constant) return std::nullopt;
  return Finding{
      Kind::kError, "the reference does not depend on its inputs",
      "It must compute the outputs from the Batch that it is given."};
}

// Other inputs may rightly give the same integers, such as the same token. But
// an operator throws for an undefined tensor.
bool OutputReference::GivesWithoutInputs(
    const std::vector<at::Tensor>& plain) const {
  // The model's weights may be all that the reference needs.
  if (options_.model && inputs_.empty()) return false;
  std::vector<at::Tensor> values = values_;
  std::fill_n(values.begin(), inputs_.size(), at::Tensor());
  try {
    return std::ranges::equal(plain, Compute(values), &at::Tensor::equal);
  } catch (const std::exception& /*it_reads_an_input*/) {
    return false;
  }
}

bool OutputReference::IgnoresItsInputs(
    const std::vector<at::Tensor>& plain) const {
  std::vector<at::Tensor> others = values_;
  for (at::Tensor& value : others) {
    if (MayBePerturbed(value))
      value = value.flatten().flip(0).view(value.sizes()) / 2;
  }
  return std::ranges::equal(plain, Compute(others), &at::Tensor::equal);
}

CheckResult OutputReference::TakeResults(const std::vector<at::Tensor>& plain,
                                         const std::vector<at::Tensor>& again,
                                         const std::vector<at::Tensor>& exact) {
  Finding unrepeatable{
      Kind::kError, "a second call of the reference gives another result",
      "It must keep no state, such as a cache, and draw no random numbers. "
      "Call eval() on a module with dropout."};
  if (!std::ranges::equal(plain, again, {}, &at::Tensor::sizes,
                          &at::Tensor::sizes))
    return unrepeatable;
  if (!std::ranges::equal(plain, exact, {}, &at::Tensor::sizes,
                          &at::Tensor::sizes))
    return Finding{Kind::kError,
                   "the outputs of the reference have other shapes in float64"};
  if (std::ranges::none_of(plain, &at::Tensor::numel))
    return Finding{
        Kind::kError,
        "the reference gives no element, so there is nothing to compare"};

  for (size_t i = 0; i < plain.size(); ++i) {
    const at::ScalarType dtype = plain[i].scalar_type();
    const at::Tensor own = Widen(plain[i]);
    ReferenceOutput& output = outputs_.emplace_back(dtype, Widen(exact[i]));
    // Infinities are fine where they are meant, as in masked logits.
    if ((own.isnan() | (own.isinf() & own.ne(output.exact)) |
         (output.exact.isfinite().logical_not() & own.isfinite()))
            .any()
            .item<bool>()) {
      return Finding{Kind::kError,
                     absl::StrCat(NameOfOutput(i, plain.size()),
                                  " is not finite in one process, so there is "
                                  "nothing to compare with")};
    }
    // A GPU may add in another order each time.
    const double between_runs =
        Device().is_cpu() ? 0 : 4 * EpsilonOf(dtype) * OrderFactor(dtype);
    if (Largest(FiniteOrZero((Widen(again[i]) - own).abs())) >
        between_runs * Largest(FiniteOrZero(own.abs())))
      return unrepeatable;

    if (EpsilonOf(dtype) == 0) {
      output.noise = at::zeros(own.sizes(), at::kDouble);
      output.alternatives = {own};
      continue;
    }
    follows_dtype_ &=
        EpsilonOf(exact[i].scalar_type()) == EpsilonOf(at::kDouble);
    const at::ScalarType precision = PrecisionOf(dtype);
    output.epsilon = EpsilonOf(precision);
    for (const at::Tensor& value : values_)
      output.epsilon = std::max(output.epsilon, EpsilonOfInput(value));
    const at::Tensor last_bit =
        FiniteOrZero(output.exact.abs()) *
        (EpsilonOf(precision) / 2 * OrderFactor(precision));
    output.noise = at::maximum(
        last_bit,
        kRoundingsOnRanks * Pooled(FiniteOrZero((own - output.exact).abs())));
  }
  return std::nullopt;
}

void OutputReference::Probe(int world) {
  // For each output, the largest change that a probe has made, and the sum of
  // the squared distances between one process and float64.
  std::vector<at::Tensor> changes;
  std::vector<at::Tensor> squares;
  for (const ReferenceOutput& output : outputs_) {
    changes.push_back(at::zeros_like(output.noise));
    squares.push_back(at::zeros_like(output.noise));
  }
  std::vector<size_t> perturbed;
  for (size_t i = 0; i < values_.size(); ++i) {
    if (MayBePerturbed(values_[i])) perturbed.push_back(i);
  }
  at::ScalarType coarsest = at::kDouble;
  for (int probe = 0; probe < kOutputProbes; ++probe) {
    std::vector<at::Tensor> values = values_;
    for (const size_t i : perturbed) {
      const at::ScalarType precision = PrecisionOf(values[i].scalar_type());
      coarsest = std::ranges::max(coarsest, precision, {}, EpsilonOf);
      // Each tensor gets signs of its own. Layers are mostly split along the
      // last dimension, and otherwise along the first.
      const int seed = 2 * static_cast<int>(probe * values.size() + i);
      values[i] =
          probe % 2 == 0 || values[i].dim() == 0
              ? Perturbed({values[i]}, precision, seed, /*of_batch=*/false)[0]
              : PerturbedBySlices(values[i], probe % 3 == 0 ? 0 : -1, world,
                                  precision, seed);
    }
    const std::vector<at::Tensor> plain = Compute(values);
    const std::vector<at::Tensor> exact = Compute(InFloat64(values));
    for (size_t i = 0; i < outputs_.size(); ++i) {
      ReferenceOutput& output = outputs_[i];
      if (i >= std::min(plain.size(), exact.size()) ||
          plain[i].sizes() != output.exact.sizes() ||
          exact[i].sizes() != output.exact.sizes())
        continue;
      if (EpsilonOf(output.dtype) == 0) {
        output.alternatives.insert(output.alternatives.end(),
                                   {Widen(plain[i]), Widen(exact[i])});
        continue;
      }
      changes[i] = at::maximum(
          changes[i], FiniteOrZero((Widen(exact[i]) - output.exact).abs()));
      squares[i] +=
          FiniteOrZero((Widen(plain[i]) - Widen(exact[i])).abs()).square();
    }
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    ReferenceOutput& output = outputs_[i];
    const at::Tensor of_inputs =
        changes[i] * (OrderFactor(coarsest) / kLargestOfProbes);
    const at::Tensor of_rounding =
        kRoundingsOnRanks * (squares[i] / kOutputProbes).sqrt();
    output.noise =
        at::maximum(output.noise, Pooled(at::maximum(of_inputs, of_rounding)));
  }
}

}  // namespace lockstep::internal::inline expect
