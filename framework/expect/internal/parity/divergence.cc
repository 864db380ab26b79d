#include "lockstep/expect/internal/parity/divergence.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>
#include <utility>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/expect/internal/tensor_text.h"

namespace lockstep::internal::inline expect {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The elements that some ranks hold, concatenated, beside the expected value
// and the tolerance of each.
struct Sample {
  Sample(const Expectation& expectation, const std::vector<RankPart>& parts) {
    std::vector<at::Tensor> rows[3];
    for (const RankPart& part : parts) {
      rows[0].push_back(part.values);
      rows[1].push_back(part.Select(expectation.values));
      rows[2].push_back(part.Select(expectation.allowed));
    }
    actual = at::cat(rows[0]);
    expected = at::cat(rows[1]);
    allowed = at::cat(rows[2]);
  }

  at::Tensor Distance() const {
    return (actual - expected).abs().nan_to_num(kInfinity, kInfinity);
  }
  at::Tensor Beyond() const { return Distance() > allowed; }

  // Whether scaling `expected` by `factor` removes most of the difference, and
  // leaves the rest within the tolerance.
  bool IsExplainedBy(double factor) const {
    const at::Tensor rest = (actual - factor * expected).abs();
    return (rest <= allowed * std::max(1.0, std::abs(factor)))
               .all()
               .item<bool>() &&
           3 * rest.norm().item<double>() <= Distance().norm().item<double>();
  }

  at::Tensor actual;
  at::Tensor expected;
  at::Tensor allowed;
};

struct Factor {
  double value;
  std::string words;   // "2 times"
  std::string symbol;  // " (factor W)"
  std::string hint;
};

std::optional<Factor> ConstantFactor(const Sample& sample, int world) {
  const std::optional<double> best = BestFactor(sample.actual, sample.expected);
  if (!best || !std::isfinite(*best)) return std::nullopt;
  const double w = world;
  const std::string is_world =
      absl::StrCat("W = ", world, " is the number of ranks. ");
  const Factor known[] = {
      {w, absl::StrCat(world, " times"), " (factor W)",
       is_world + "Is there a sum over the ranks where their mean is wanted?"},
      {1 / w, absl::StrCat("1/", world, " of"), " (factor 1/W)",
       is_world + "Is it divided by W once too often, or is a sum over the "
                  "ranks missing?"},
      {w * w, absl::StrCat(world * world, " times"), " (factor W^2)",
       is_world + "Is it multiplied by W, not divided?"},
      {1 / (w * w), absl::StrCat("1/", world * world, " of"), " (factor 1/W^2)",
       is_world + "Is it divided by W too often?"}};
  constexpr double kNear = 0.05;
  for (const Factor& factor : known) {
    if (world > 1 && std::abs(*best / factor.value - 1) < kNear &&
        sample.IsExplainedBy(factor.value))
      return factor;
  }
  // Any two numbers differ by some factor, so one element proves nothing.
  if (sample.expected.ne(0).sum().item<int64_t>() < 2 ||
      !sample.IsExplainedBy(*best))
    return std::nullopt;
  return Factor{
      *best,
      absl::StrFormat("%.*g times", std::abs(*best - 1) < 1e-2 ? 9 : 4, *best)};
}

std::string NumberText(const at::Tensor& element) {
  return element.is_complex() ? ElementText(element)
                              : absl::StrFormat("%.9g", element.item<double>());
}

std::string WorstElement(const Expectation& expectation,
                         const std::vector<RankPart>& parts,
                         const Sample& sample) {
  const at::Tensor beyond = sample.Beyond();
  const int64_t count = beyond.sum().item<int64_t>();
  const at::Tensor distance = sample.Distance();
  const int64_t worst =
      (count > 0 ? distance.masked_fill(beyond.logical_not(), -1) : distance)
          .argmax()
          .item<int64_t>();
  int64_t index = worst;
  auto part = parts.begin();
  for (; index >= part->values.numel(); ++part) index -= part->values.numel();
  const int64_t position = part->positions.defined()
                               ? part->positions[index].item<int64_t>()
                               : part->start + index;

  const std::string values =
      absl::StrCat(NumberText(sample.actual[worst]), " where one process has ",
                   NumberText(sample.expected[worst]));
  if (count == 0)
    return absl::StrCat("At ", IndexText(position, expectation.shape),
                        " it is ", values, "\n");
  const std::string margin = absl::StrFormat(
      " (off by %.3g, allowed %.3g)\n", distance[worst].item<double>(),
      sample.allowed[worst].item<double>());
  if (expectation.shape.empty()) return absl::StrCat("It is ", values, margin);
  return absl::StrCat(
      count, " of the ", sample.actual.numel(),
      " elements that those ranks hold together are off. The worst is at ",
      IndexText(position, expectation.shape), " on rank ", part->rank, ": ",
      values, margin);
}

// Returns the parts that differ from a lower rank's in an element that both
// hold.
std::vector<RankPart> DisagreeingParts(const Expectation& expectation,
                                       const std::vector<RankPart>& parts) {
  std::vector<RankPart> disagreeing;
  if (!expectation.allowed_between_ranks) return disagreeing;
  const at::Tensor first = Assemble(parts, expectation.values);
  std::ranges::copy_if(parts, std::back_inserter(disagreeing),
                       [&](const RankPart& part) {
                         return ((part.values - part.Select(first)).abs() >
                                 *expectation.allowed_between_ranks)
                             .any()
                             .item<bool>();
                       });
  return disagreeing;
}

// Explains why ranks differ from each other in elements that they share.
std::string ExplainDisagreement(const Expectation& expectation,
                                const std::vector<RankPart>& parts) {
  constexpr const char* kFact =
      "Ranks that hold the same elements also differ from each other.";
  if (!expectation.reduced) return kFact;
  const at::Tensor sum = at::zeros_like(expectation.values);
  const at::Tensor count = at::zeros_like(sum, at::kDouble);
  for (const RankPart& part : parts) {
    const at::Tensor places = part.Select(at::arange(sum.numel()));
    sum.index_add_(0, places, part.values.to(sum.scalar_type()));
    count.index_add_(0, places, at::ones({places.numel()}, at::kDouble));
  }
  for (const auto& [word, whole] :
       {std::pair("mean", sum / count), std::pair("sum", sum)}) {
    if (Sample(expectation, {{.values = whole}}).Beyond().any().item<bool>())
      continue;
    return absl::StrCat(kFact, " Their ", word,
                        " is right, so the collective that takes it is "
                        "missing.");
  }
  return kFact;
}

}  // namespace

at::Tensor RankPart::Select(const at::Tensor& whole) const {
  return positions.defined() ? whole.index_select(0, positions)
                             : whole.narrow(0, start, values.numel());
}

at::Tensor PositionsOfPart(
    absl::FunctionRef<at::Tensor(const at::Tensor&)> part,
    at::IntArrayRef shape, std::string_view check, std::string_view tensor) {
  const int64_t count = c10::multiply_integers(shape);
  const at::Tensor positions = part(at::arange(count, at::kLong).view(shape));
  TORCH_CHECK(positions.defined() && positions.scalar_type() == at::kLong &&
                  (positions.ge(-1) & positions.lt(count)).all().item<bool>(),
              check,
              ": a part must be elements of what it is given, and is not for ",
              tensor);
  return positions.cpu().contiguous();
}

at::Tensor Assemble(const std::vector<RankPart>& parts,
                    const at::Tensor& fallback) {
  const at::Tensor whole = fallback.clone();
  for (const RankPart& part : std::views::reverse(parts)) {
    const at::Tensor values = part.values.to(whole.scalar_type());
    part.positions.defined() ? whole.index_copy_(0, part.positions, values)
                             : part.Select(whole).copy_(values);
  }
  return whole;
}

std::optional<double> BestFactor(const at::Tensor& actual,
                                 const at::Tensor& expected) {
  const double square = expected.abs().square().sum().item<double>();
  if (square == 0) return std::nullopt;
  return at::real((actual * expected.conj()).sum()).item<double>() / square;
}

std::optional<Divergence> FindDivergence(const Expectation& expectation,
                                         const std::vector<RankPart>& parts,
                                         int world) {
  if (expectation.values.numel() == 0 || parts.empty()) return std::nullopt;
  std::vector<RankPart> off;
  std::ranges::copy_if(
      parts, std::back_inserter(off), [&](const RankPart& part) {
        return Sample(expectation, {part}).Beyond().any().item<bool>();
      });
  const std::vector<RankPart> disagreeing =
      DisagreeingParts(expectation, parts);
  if (off.empty()) off = disagreeing;
  std::string scale;
  if (off.empty()) {
    const Sample all(expectation, parts);
    const std::optional<double> factor = BestFactor(all.actual, all.expected);
    const double allowed = expectation.allowed_factor.value_or(kInfinity);
    if (!factor || std::abs(*factor - 1) <= allowed) return std::nullopt;
    scale = absl::StrFormat(
        "As a whole it is %.9g times as large (allowed: 1 +- %.3g)\n", *factor,
        allowed);
    std::ranges::copy_if(
        parts, std::back_inserter(off),
        [](const RankPart& part) { return part.values.numel() > 0; });
  }

  const Sample sample(expectation, off);
  Divergence divergence = {
      .predicate = "differs from that of one process",
      .details = scale + WorstElement(expectation, off, sample)};
  for (const RankPart& part : off) divergence.ranks.push_back(part.rank);
  if (!sample.actual.ne(0).any().item<bool>()) {
    divergence.predicate = "is zero or missing, unlike that of one process";
  } else if (const std::optional<Factor> factor = ConstantFactor(sample, world);
             factor &&
             (!factor->hint.empty() || expectation.values.numel() > 1)) {
    divergence.predicate = absl::StrCat("is ", factor->words,
                                        " that of one process", factor->symbol);
    // A wrong collective would have scaled it on all ranks.
    if (!factor->hint.empty() && expectation.reduced &&
        Sample(expectation, parts).IsExplainedBy(factor->value))
      absl::StrAppend(&divergence.details, factor->hint, "\n");
  } else if (!disagreeing.empty()) {
    divergence.details += ExplainDisagreement(expectation, parts) + "\n";
  } else {
    constexpr double kFew = 0.1;
    divergence.in_few_elements =
        scale.empty() &&
        sample.Beyond().to(at::kDouble).mean().item<double>() <= kFew;
  }
  if (expectation.too_sensitive) {
    divergence.details +=
        "The last bit of the weights changes it so much that this may be "
        "rounding. Try a wider dtype, or weights without ties.\n";
  }
  return divergence;
}

}  // namespace lockstep::internal::inline expect
