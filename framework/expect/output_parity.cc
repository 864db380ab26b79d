// The course of an output parity check. The lowest rank runs the reference, and
// compares the parts that all ranks send it.

#include "lockstep/expect/output_parity.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/internal/leaves.h"
#include "lockstep/expect/internal/parity/output_divergence.h"
#include "lockstep/expect/internal/parity/output_reference.h"
#include "lockstep/expect/internal/parity/parity_report.h"
#include "lockstep/expect/internal/parity/participants.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/expect/replicated.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/harness/rank.h"

namespace lockstep::internal::inline expect {
namespace {

constexpr std::string_view kOutputCall = "EXPECT_OUTPUT_PARITY()";

// A rank sends these for each output, followed by its index.
constexpr std::string_view kOutputValues = "values ";
constexpr std::string_view kOutputPositions = "positions ";

CheckResult RequireSameInputs(const Batch& inputs,
                              const OutputParityOptions& options,
                              const std::vector<int>& ranks) {
  const auto as_error = [](CheckResult result) {
    if (result && result->kind == Kind::kReplicaDrift) {
      result->details +=
          "All ranks must give the same whole inputs and weights. If they are "
          "random, add .SameSeed() to the test's World.";
    }
    if (result) result->kind = Kind::kError;
    return result;
  };
  const std::tuple settings(options.split_dim, options.part != nullptr,
                            options.model != nullptr, options.precision,
                            inputs.size());
  if (CheckResult result = CheckAcrossRanks(Relation::kReplicated, "settings",
                                            settings, ranks)) {
    return Finding{
        Kind::kError,
        absl::StrCat("the ranks give ", kOutputCall,
                     " different options, or different numbers of inputs")};
  }
  if (CheckResult result = as_error(
          CheckAcrossRanks(Relation::kReplicated, "inputs", inputs, ranks)))
    return result;
  Leaves weights;
  if (options.model) AddModule(*options.model, "", weights);
  if (weights.empty()) return std::nullopt;
  return as_error(
      CompareLeaves(Relation::kReplicated, "reference", weights, ranks));
}

// Returns what this rank sends. `shapes` are those of the whole outputs.
ModelState PackOutputs(const Outputs& outputs, const ModelState& shapes,
                       const OutputParityOptions& options) {
  ModelState sent;
  for (int i = 0; i < std::ssize(outputs.tensors); ++i) {
    const at::Tensor& own = outputs.tensors[i];
    if (!own.defined()) continue;
    sent[absl::StrCat(kOutputValues, i)] = PlainElements(own).view(own.sizes());
    if (!options.part) continue;
    const at::Tensor shape = shapes.at(absl::StrCat(i));
    const at::IntArrayRef sizes(shape.const_data_ptr<int64_t>(), shape.numel());
    sent[absl::StrCat(kOutputPositions, i)] = PositionsOfPart(
        [&](const at::Tensor& whole) { return options.part(i, whole); }, sizes,
        kOutputCall, absl::StrCat("output ", i));
  }
  return sent;
}

// Finds where the elements that the ranks have sent lie in one output.
class OutputLayout {
 public:
  OutputLayout(const ReferenceOutput& output, std::string name,
               const OutputParityOptions& options)
      : dtype_(output.dtype),
        name_(std::move(name)),
        options_(options),
        all_(at::arange(output.exact.numel()).view(output.exact.sizes())) {}

  // Add the ranks in their group's order. `positions` is undefined without a
  // `part`.
  CheckResult Add(int rank, const at::Tensor& values, at::Tensor positions) {
    if (options_.split_dim) {
      const int64_t dim = *options_.split_dim;
      if (dim < -all_.dim() || dim >= all_.dim())
        return Finding{Kind::kError,
                       absl::StrCat("split_dim is ", dim, ", and ", name_,
                                    " has ", all_.dim(), " dimensions")};
      const int64_t size =
          values.dim() == all_.dim() ? values.size(dim) : all_.size(dim);
      positions = all_.slice(dim, taken_, taken_ + size);
      taken_ += size;
    }
    if (!positions.defined()) positions = all_;
    if (values.sizes() != positions.sizes() || values.scalar_type() != dtype_) {
      const bool is_split = options_.split_dim || options_.part;
      return Finding{
          Kind::kParity,
          absl::StrCat(name_, " on rank ", rank, " is ", TypeText(values),
                       ", and ",
                       is_split ? "its part of that of one process"
                                : "that of one process",
                       " is ", TypeText(dtype_, positions.sizes())),
          values.scalar_type() != dtype_
              ? "If the dtype is meant to change, convert the result in the "
                "reference too."
          : is_split ? "The whole is " + TypeText(dtype_, all_.sizes()) + "."
                     : "If the output is split over the ranks, set "
                       "OutputParityOptions::split_dim."};
    }
    const at::Tensor held = positions.flatten().ge(0);
    parts_.push_back({.rank = rank,
                      .positions = positions.flatten().masked_select(held),
                      .values = Widen(values.flatten().masked_select(held))});
    return std::nullopt;
  }

  CheckResult FindGap() const {
    if (parts_.empty())
      return Finding{Kind::kError,
                     absl::StrCat("no rank has ", name_,
                                  ", so there is nothing to compare")};
    const at::Tensor missing = at::ones({all_.numel()}, at::kBool);
    for (const RankPart& part : parts_)
      missing.index_fill_(0, part.positions, false);
    const at::Tensor places = missing.nonzero();
    if (places.numel() == 0) return std::nullopt;
    return Finding{
        Kind::kParity,
        absl::StrCat("no rank has ", places.numel(), " elements of ", name_,
                     ", from ",
                     IndexText(places[0].item<int64_t>(), all_.sizes()), " on"),
        "The ranks' parts must cover the whole, which is " +
            TypeText(dtype_, all_.sizes()) + "."};
  }

  const std::string& name() const { return name_; }
  const std::vector<RankPart>& parts() const { return parts_; }

 private:
  const at::ScalarType dtype_;
  const std::string name_;
  const OutputParityOptions& options_;
  const at::Tensor all_;  // The position of each element of the whole.
  int64_t taken_ = 0;     // How much of `split_dim` the ranks so far have.
  std::vector<RankPart> parts_;
};

CheckResult CompareOutputs(OutputReference& reference,
                           std::vector<ModelState> sent,
                           const std::vector<int>& ranks,
                           const OutputParityOptions& options) {
  const std::vector<ReferenceOutput>& outputs = reference.outputs();
  std::vector<OutputLayout> layouts;
  for (size_t i = 0; i < outputs.size(); ++i) {
    OutputLayout& layout = layouts.emplace_back(
        outputs[i], NameOfOutput(i, outputs.size()), options);
    for (const int rank : options.ranks.internal_order(ranks)) {
      const size_t sender = std::ranges::find(ranks, rank) - ranks.begin();
      const at::Tensor values = sent[sender][absl::StrCat(kOutputValues, i)];
      if (!values.defined()) continue;
      if (CheckResult misfit = layout.Add(
              rank, values, sent[sender][absl::StrCat(kOutputPositions, i)]))
        return misfit;
    }
    if (CheckResult gap = layout.FindGap()) return gap;
  }

  const int world = static_cast<int>(ranks.size());
  const auto compare = [&] {
    Divergences divergences;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (auto divergence = FindOutputDivergence(
              outputs[i], layouts[i].parts(), reference.named_inputs(), world))
        divergences.emplace_back(layouts[i].name(), *std::move(divergence));
    }
    return divergences;
  };
  if (!compare().empty()) {
    reference.Probe(world);
    const char* const closing =
        reference.follows_dtype()
            ? ""
            : "The reference did not return float64 for float64 inputs, so its "
              "own rounding may be missed. Does it compute from the Batch that "
              "it is given?";
    if (CheckResult report = ReportDivergences("", compare(), closing))
      return report;
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!IsLostInNoise(outputs[i], world)) continue;
    return Finding{
        Kind::kError,
        absl::StrCat("rounding changes ", layouts[i].name(),
                     " so much in one process that even zeros would pass"),
        "Use a wider dtype, or inputs and weights of a smaller scale."};
  }
  return std::nullopt;
}

}  // namespace

CheckResult RunOutputParity(const Outputs& outputs, const Batch& inputs,
                            const ReferenceFunction& reference,
                            const OutputParityOptions& options) {
  AssignmentFor(kOutputCall);
  const Participants participants(kOutputCall, options.ranks.internal_ranks());
  const std::vector<int>& ranks = participants.ranks();
  if (ranks.empty()) return std::nullopt;
  TORCH_CHECK(!options.split_dim || !options.part,
              "EXPECT_OUTPUT_PARITY: set split_dim or part, and not both");
  TORCH_CHECK(!options.precision || EpsilonOf(*options.precision) > 0,
              "EXPECT_OUTPUT_PARITY: the precision must be a floating dtype");
  TORCH_CHECK(
      std::ranges::any_of(inputs, &at::Tensor::defined),
      "EXPECT_OUTPUT_PARITY: there are no inputs to give the reference");
  participants.Meet();
  if (CheckResult result = RequireSameInputs(inputs, options, ranks))
    return result;

  OutputReference one_process(inputs, reference, options);
  if (CheckResult result =
          participants.OnLeader([&] { return one_process.Run(); }))
    return result;
  ModelState shapes;
  for (const ReferenceOutput& output : one_process.outputs())
    shapes.emplace(absl::StrCat(shapes.size()),
                   at::tensor(output.exact.sizes(), at::kLong));
  shapes = participants.Broadcast(shapes);

  CheckResult miscount;
  if (outputs.tensors.size() != shapes.size()) {
    miscount = {
        Kind::kError,
        absl::StrCat("rank ", Rank(), " has ", outputs.tensors.size(),
                     " outputs, and the reference gives ", shapes.size()),
        "Give an undefined tensor for an output that a rank lacks."};
  }
  if (CheckResult result = participants.FirstFinding(miscount)) return result;
  std::vector<ModelState> sent =
      participants.Gather(PackOutputs(outputs, shapes, options));
  return participants.OnLeader([&] {
    return CompareOutputs(one_process, std::move(sent), ranks, options);
  });
}

}  // namespace lockstep::internal::inline expect
