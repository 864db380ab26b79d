#include "lockstep/expect/internal/parity/output_divergence.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <tuple>
#include <utility>

#include "ATen/ATen.h"
#include "ATen/ExpandUtils.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/expect/internal/tensor_text.h"

namespace lockstep::internal::inline expect {
namespace {

// These are the limits on one element's error, and on the root mean square of a
// rank's errors, in units of the noise. Both grow with the root of the world's
// size, and the second is wider where it is taken over few elements.
double LimitOfElement(int world) { return 3 * std::sqrt(world + 2); }
double LimitOfMean(int world, int64_t elements) {
  return 0.6 * std::sqrt(world + 2) *
         (1 + 4 / std::sqrt(static_cast<double>(elements)));
}

// Takes what needs no tolerance out of the comparison: infinities, and integers
// that one process gives too if it rounds in another way.
Expectation ExpectOutput(const ReferenceOutput& output,
                         std::vector<RankPart>& parts, int world) {
  const at::Tensor exact = output.exact.flatten();
  const at::Tensor finite = at::where(exact.isfinite(), exact, 0);
  for (RankPart& part : parts) {
    const at::Tensor expected = part.Select(exact);
    at::Tensor right = part.values.eq(expected);
    for (const at::Tensor& other : output.alternatives)
      right |= part.values.eq(part.Select(other.flatten()));
    part.values = at::where(
        right, part.Select(finite),
        at::where(expected.isfinite(), part.values, part.values - expected));
  }
  const at::Tensor allowed = LimitOfElement(world) * output.noise.flatten();
  return {.values = finite,
          .shape = output.exact.sizes().vec(),
          .allowed = allowed,
          .allowed_between_ranks = 2 * Largest(allowed),
          .reduced = true};
}

// A small error in every element, such as a bias too many, shows only here.
std::optional<Divergence> FindCommonError(const ReferenceOutput& output,
                                          const Expectation& expectation,
                                          const std::vector<RankPart>& parts,
                                          int world) {
  Divergence divergence{.predicate = "differs from that of one process"};
  for (const RankPart& part : parts) {
    const at::Tensor noise = part.Select(output.noise.flatten());
    const at::Tensor expected = part.Select(expectation.values);
    const at::Tensor errors =
        ((part.values - expected).abs() / noise).masked_select(noise.gt(0));
    if (errors.numel() == 0) continue;
    const double excess = errors.square().mean().sqrt().item<double>() /
                          LimitOfMean(world, errors.numel());
    if (excess <= 1) continue;
    divergence.ranks.push_back(part.rank);
    if (divergence.ranks.size() > 1) continue;
    divergence.details = absl::StrFormat(
        "No single element is far off, but together they are %.3g times as far "
        "from float64 as rounding can explain.\n",
        excess);
    const double factor = BestFactor(part.values, expected).value_or(1);
    if (2 * (part.values - factor * expected).norm().item<double>() <
        (part.values - expected).norm().item<double>())
      divergence.predicate =
          absl::StrFormat("is %.4g times that of one process", factor);
  }
  if (divergence.ranks.empty()) return std::nullopt;
  return divergence;
}

// The ranks' output beside that of one process, all in the output's shape.
struct WholeOutput {
  at::Tensor actual;
  at::Tensor expected;
  at::Tensor allowed;
  double epsilon;
};

// Returns the tensor with a row for each index of `dim`.
at::Tensor RowsAlong(int64_t dim, const at::Tensor& tensor) {
  return tensor.movedim(dim, 0).reshape({tensor.size(dim), -1});
}

// Describes the first slice along `dim` that is off, if it is right elsewhere.
std::string MisplacedAlong(int64_t dim, const WholeOutput& whole) {
  // With fewer elements, a match may be chance.
  constexpr int64_t kFewestElements = 3;
  constexpr int64_t kMaxCandidates = 64;
  const at::Tensor actual = RowsAlong(dim, whole.actual);
  const at::Tensor expected = RowsAlong(dim, whole.expected);
  const at::Tensor allowed = RowsAlong(dim, whole.allowed);
  const at::Tensor off = (actual - expected).abs().gt(allowed).any(1).nonzero();
  if (off.numel() == 0) return "";
  const auto first = off[0].item<int64_t>();
  const at::Tensor candidates =
      (actual[first] - expected).abs().le(allowed).all(1).nonzero();
  int64_t source = 0;
  int64_t longest = 0;
  for (int64_t i = 0; i < std::min(candidates.numel(), kMaxCandidates); ++i) {
    const auto from = candidates[i].item<int64_t>();
    const int64_t room = actual.size(0) - std::max(first, from);
    const at::Tensor fits =
        (actual.narrow(0, first, room) - expected.narrow(0, from, room))
            .abs()
            .le(allowed.narrow(0, from, room))
            .all(1);
    const auto length = fits.cumprod(0).sum().item<int64_t>();
    if (length > longest) std::tie(source, longest) = std::pair(from, length);
  }
  const at::Tensor telling = expected.narrow(0, source, longest)
                                 .abs()
                                 .gt(allowed.narrow(0, source, longest));
  if (telling.sum().item<int64_t>() < kFewestElements) return "";
  return absl::StrFormat(
      "Along dimension %d, the slice [%d, %d) holds what one process has at "
      "[%d, %d). Are the ranks' parts cut or joined in another order?\n",
      dim, first, first + longest, source, source + longest);
}

// The ranks' errors, explained as a multiple of one input. The sizes are root
// mean squares, in units of the noise.
struct AddedInput {
  std::string name;
  double factor;
  double input_size;
  double output_size;
  double error_size;
  double rest_size;  // Of the error that the multiple leaves.
};

std::vector<AddedInput> FitInputs(const WholeOutput& whole,
                                  const NamedInputs& inputs, int world) {
  const at::Tensor counts = whole.allowed.gt(0);
  const auto in_noise = [&](const at::Tensor& values) {
    return (LimitOfElement(world) * values / whole.allowed)
        .masked_select(counts);
  };
  const auto size_of = [](const at::Tensor& values) {
    return values.abs().square().mean().sqrt().item<double>();
  };
  const at::Tensor error = in_noise(whole.actual - whole.expected);
  std::vector<AddedInput> fits;
  for (const auto& [name, input] : inputs) {
    if (!input.defined() || input.layout() != at::kStrided ||
        error.numel() < 2 ||
        !at::is_expandable_to(input.sizes(), whole.actual.sizes()))
      continue;
    const at::Tensor term = in_noise(Widen(input.detach().cpu()));
    if (const std::optional<double> factor = BestFactor(error, term))
      fits.push_back({name, *factor, size_of(term),
                      size_of(in_noise(whole.expected)), size_of(error),
                      size_of(error - *factor * term)});
  }
  return fits;
}

// Whether the factor is that of an input which every rank adds, and is so many
// standard errors from zero that chance cannot explain it.
bool IsAddedOnEveryRank(const AddedInput& fit, int64_t elements, int world) {
  constexpr double kNear = 0.7;
  constexpr double kStandardErrors = 7;
  return fit.factor > kNear * (world - 1) && fit.factor < (world - 1) / kNear &&
         fit.factor * fit.input_size *
                 std::sqrt(static_cast<double>(elements)) >
             kStandardErrors * fit.rest_size;
}

// A bias can be smaller than the noise, and still stand out by its pattern. But
// a few elements show no pattern, and a bias below the output's last bit may
// itself be rounded up to that bit.
bool StandsOut(const AddedInput& fit, const WholeOutput& whole) {
  constexpr int64_t kFewestElements = 16;
  return whole.actual.numel() >= kFewestElements &&
         fit.factor * fit.input_size > 0.6 * whole.epsilon * fit.output_size;
}

// Says so if the difference is a multiple of one of the inputs. Unless the
// output `is_off` anyway, only the multiple for an addition on every rank
// counts.
std::string InputAddedAgain(const WholeOutput& whole, const NamedInputs& inputs,
                            int world, bool is_off) {
  for (const AddedInput& fit : FitInputs(whole, inputs, world)) {
    const bool explains = 2 * fit.rest_size < fit.error_size;
    const int64_t elements = whole.actual.numel();
    if (!is_off && !StandsOut(fit, whole)) continue;
    if (IsAddedOnEveryRank(fit, elements, world) &&
        (explains || fit.rest_size < LimitOfMean(world, elements))) {
      return absl::StrFormat(
          "The difference is %d times %s. Is that added on every rank before "
          "the sum, and not once after it?\n",
          world - 1, fit.name);
    }
    if (is_off && explains && std::abs(fit.factor) > 0.5)
      return absl::StrFormat("The difference is %.3g times %s.\n", fit.factor,
                             fit.name);
  }
  return "";
}

}  // namespace

std::optional<Divergence> FindOutputDivergence(const ReferenceOutput& output,
                                               std::vector<RankPart> parts,
                                               const NamedInputs& inputs,
                                               int world) {
  const Expectation expectation = ExpectOutput(output, parts, world);
  std::optional<Divergence> divergence =
      FindDivergence(expectation, parts, world);
  if (!divergence)
    divergence = FindCommonError(output, expectation, parts, world);
  if (divergence) {
    std::erase_if(parts, [&](const RankPart& part) {
      return std::ranges::count(divergence->ranks, part.rank) == 0;
    });
  }
  const WholeOutput whole{
      Assemble(parts, expectation.values).view(expectation.shape),
      expectation.values.view(expectation.shape),
      expectation.allowed.view(expectation.shape), output.epsilon};
  const std::string added =
      InputAddedAgain(whole, inputs, world, /*is_off=*/divergence.has_value());
  if (!divergence) {
    if (added.empty()) return std::nullopt;
    return Divergence{.predicate = "differs from that of one process",
                      .details = added};
  }
  for (int64_t dim = 0; dim < whole.actual.dim(); ++dim) {
    const std::string misplaced = MisplacedAlong(dim, whole);
    if (misplaced.empty()) continue;
    divergence->predicate = "has a misplaced slice";
    divergence->details += misplaced;
    return divergence;
  }
  divergence->details += added;
  return divergence;
}

bool IsLostInNoise(const ReferenceOutput& output, int world) {
  const at::Tensor exact = output.exact.flatten();
  constexpr int64_t kFewestElements = 16;
  if (exact.numel() < kFewestElements || EpsilonOf(output.dtype) == 0)
    return false;
  const RankPart zeros{.values = exact.masked_fill(exact.isfinite(), 0)};
  return !zeros.values.equal(exact) &&
         !FindOutputDivergence(output, {zeros}, {}, world);
}

}  // namespace lockstep::internal::inline expect
