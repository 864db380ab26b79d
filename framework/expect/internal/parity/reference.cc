#include "lockstep/expect/internal/parity/reference.h"

#include <algorithm>
#include <exception>
#include <iterator>
#include <string_view>
#include <utility>

#include "ATen/ATen.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/internal/leaves.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/parallel/sharded_access.h"
#include "torch/optim/optimizer.h"

namespace lockstep::internal::inline expect {
namespace {

// How often the reference runs again on perturbed values before it reports a
// difference. In 16 bits so many values lie at a kink, such as a ReLU's, that
// one round would miss some.
constexpr int kPerturbationsPerRound = 16;
constexpr int kRoundsIn16Bits = 4;

at::Tensor Row(const at::Tensor& tensor) {
  return Widen(Elements(tensor)).clone();
}

std::vector<at::Tensor> CopiesOf(const std::vector<Slot>& slots) {
  std::vector<at::Tensor> copies(slots.size());
  std::ranges::transform(slots, copies.begin(), [](const Slot& slot) {
    return slot.tensor.detach().clone();
  });
  return copies;
}

void Assign(const std::vector<Slot>& slots,
            const std::vector<at::Tensor>& values) {
  for (size_t i = 0; i < slots.size(); ++i) {
    // A step may have changed the shape of a buffer.
    if (slots[i].tensor.sizes() == values[i].sizes()) {
      slots[i].tensor.detach().copy_(values[i]);
    } else {
      slots[i].tensor.set_data(values[i].clone());
    }
  }
}

// Fails unless the ranks together hold every element of `slot`. In the message,
// `what` comes before the parameter's name.
std::optional<Finding> FindMissingElements(const Slot& slot,
                                           const PartsByName& parts_by_name,
                                           std::string_view what) {
  const std::string start = "before step 1, no rank has ";
  if (!parts_by_name.contains(slot.name)) {
    return Finding{Kind::kParity, start + "the parameter " + Quoted(slot.name),
                   "Names must be those of the plain model. Scheme::plain_name "
                   "can map them."};
  }
  std::vector<RankPart> ones = parts_by_name.at(slot.name);
  for (RankPart& part : ones) part.values = at::ones_like(part.values);
  const at::Tensor missing =
      Assemble(ones, at::zeros_like(Row(slot.tensor))).eq(0).nonzero();
  if (missing.numel() == 0) return std::nullopt;
  return Finding{
      Kind::kParity,
      absl::StrCat(start, missing.numel(), " elements of ", what,
                   Quoted(slot.name), ", from ",
                   IndexText(missing[0].item<int64_t>(), slot.shape), " on"),
      "The ranks' parts must cover the whole."};
}

}  // namespace

Reference::Reference(BoundModel model, const ParityOptions& options, int world)
    : model_(std::move(model)), options_(options), world_(world) {
  for (Slot& slot : SlotsOf(*model_.module))
    (slot.is_buffer ? buffers_ : parameters_).push_back(std::move(slot));
  compared_ = ComparedBuffers(buffers_, options.ignored_buffers);
  precision_ = options.precision.value_or(at::kDouble);
  for (const Slot& slot : parameters_) {
    precision_ =
        std::ranges::max(precision_, slot.tensor.scalar_type(), {}, EpsilonOf);
  }
}

std::optional<Finding> Reference::TakeValuesOf(const torch::nn::Module& given) {
  for (const Slot& theirs : SlotsOf(given)) {
    for (const Slot& ours : parameters_) {
      if (theirs.is_buffer || !ours.tensor.is_alias_of(theirs.tensor)) continue;
      return Finding{
          Kind::kError,
          absl::StrCat("two models from the factory share ", Quoted(ours.name)),
          "It must make a new model each time, or the scheme is compared with "
          "itself."};
    }
  }
  SetState(*model_.module, GatherState(given));
  return FindUnknownBuffer(buffers_, options_.ignored_buffers);
}

std::optional<Finding> Reference::Begin(const RanksStep& ranks,
                                        bool own_update) {
  stepped_ = parameters_;
  for (Slot& slot : stepped_) {
    if (auto gap = FindMissingElements(slot, ranks.parameters, "")) return gap;
    if (auto gap = FindMissingElements(slot, ranks.gradients, kGradientOf))
      return gap;
    // A scheme's own update may keep master weights, and Adam cannot work in
    // float16. So the reference updates a float32 copy.
    if (own_update && IsNarrow(slot.tensor.scalar_type())) {
      slot.tensor = slot.tensor.detach().to(at::kFloat).requires_grad_();
    }
  }
  optimizer_ = OptimizerFor(stepped_, options_);

  Divergences divergences;
  for (const Slot& slot : parameters_) {
    CompareAndAdopt(slot, {}, Row(slot.tensor), ranks.parameters, divergences);
  }
  return ReportDivergences(
      "before step 1", divergences,
      "The set-up was given a model with the right value.");
}

std::optional<Finding> Reference::Step(int step, Batch batch,
                                       const RandomState& random,
                                       RanksStep ranks) {
  batch_ = std::move(batch);
  ranks_ = std::move(ranks);
  const absl::Cleanup free_tensors = [&] { ranks_ = {}; };
  compared_.NoteStart();
  const std::vector<at::Tensor> buffers = CopiesOf(buffers_);
  const Results results = Compute(CopyOfBatch(batch_), random);
  const bool drew = !random.IsCurrent();
  if (std::optional<Finding> unusable = FindUnusableResult(step, results))
    return unusable;
  if (ranks_.losses.empty())
    return Finding{Kind::kError, "the step returned a loss on no rank"};
  std::vector<bool> reached;
  reached.reserve(parameters_.size());
  for (const Slot& slot : parameters_)
    reached.push_back(slot.tensor.grad().defined());

  const Divergences incomparable = compared_.Align(ranks_.buffers);
  const std::vector<at::Tensor> later_buffers = CopiesOf(buffers_);
  const Rerun rerun = [&](const Batch& other) {
    Assign(buffers_, buffers);
    return Compute(other, random);
  };
  Divergences divergences =
      CompareResults(Expect(results, precision_, /*with_floor=*/false));
  // If the results change even without a perturbation, the cause is not
  // rounding, and the tolerances must not be widened.
  const bool repeatable = divergences.empty() || Repeats(results, rerun);
  if (!divergences.empty() && repeatable)
    divergences = CompareWithNoise(results, rerun);
  std::ranges::copy(incomparable, std::back_inserter(divergences));

  const std::string when =
      absl::StrCat("in step ", step, " of ", options_.steps);
  if (divergences.empty()) {
    Assign(buffers_, later_buffers);
    compared_.AdoptValues(ranks_.buffers);
    return Update(when, reached);
  }
  Evidence evidence = {.draws_random_numbers = drew, .repeatable = repeatable};
  CollectEvidence(results, rerun, divergences, evidence);
  return ReportDivergences(when, divergences, AdviceFor(evidence));
}

Reference::Results Reference::Compute(const Batch& batch,
                                      const RandomState& random) {
  random.Restore();
  for (Slot& slot : parameters_) slot.tensor.mutable_grad().reset();
  const at::Tensor loss = model_.loss(batch);
  TORCH_CHECK(loss.defined() && loss.numel() == 1 && loss.requires_grad(),
              "EXPECT_PARITY: the loss must be one number that depends on the "
              "model's parameters");
  precision_ = std::ranges::max(precision_, loss.scalar_type(), {}, EpsilonOf);
  loss.backward();
  if (options_.after_backward) options_.after_backward(*model_.module);
  Results results = {Row(loss)};
  for (const Slot& slot : parameters_) {
    results.push_back(Row(slot.tensor.grad().defined()
                              ? slot.tensor.grad()
                              : at::zeros_like(slot.tensor)));
  }
  std::ranges::move(compared_.Rows(), std::back_inserter(results));
  return results;
}

double Reference::LargestGradient(const Results& results) const {
  double largest = 0;
  for (size_t i = 1; i < FirstBuffer(); ++i)
    largest = std::max(largest, Largest(results[i]));
  return largest;
}

std::vector<double> Reference::Floors(const Results& results,
                                      at::ScalarType precision) const {
  const double largest_gradient = LargestGradient(results);
  double largest_buffer = 0;
  for (size_t i = FirstBuffer(); i < results.size(); ++i) {
    if (EpsilonOf(ReductionOf(i, precision).dtype) > 0)
      largest_buffer = std::max(largest_buffer, Largest(results[i]));
  }
  std::vector<double> floors = {0};
  for (size_t i = 1; i < results.size(); ++i) {
    floors.push_back(
        FloorOfModel(i < FirstBuffer() ? largest_gradient : largest_buffer,
                     ReductionOf(i, precision)));
  }
  return floors;
}

std::optional<Finding> Reference::FindUnusableResult(
    int step, const Results& results) const {
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].isfinite().all().item<bool>()) continue;
    return Finding{
        Kind::kError,
        absl::StrCat(
            "in step ", step, ", ",
            i == 0 ? "the loss"
                   : absl::StrCat(kGradientOf, Quoted(parameters_[i - 1].name)),
            " is not finite in one process, so there is nothing to compare "
            "with")};
  }
  if (step > 1 || LargestGradient(results) > 0) return std::nullopt;
  const bool reached = std::ranges::any_of(parameters_, [](const Slot& slot) {
    return slot.tensor.grad().defined();
  });
  return Finding{
      Kind::kError,
      "all gradients are zero in one process, so any scheme would pass",
      reached ? "" : "The loss does not use the model that it is given."};
}

Reduction Reference::ReductionOf(size_t result,
                                 at::ScalarType precision) const {
  Reduction reduction = {precision, /*terms=*/1, world_};
  for (const at::Tensor& tensor : batch_)
    reduction.terms =
        std::max(reduction.terms, tensor.defined() ? tensor.numel() : 0);
  if (result >= FirstBuffer()) {
    // An integer buffer must match exactly.
    const at::ScalarType own =
        compared_.slots()[result - FirstBuffer()].tensor.scalar_type();
    reduction.dtype = EpsilonOf(own) > 0
                          ? std::ranges::max(precision, own, {}, EpsilonOf)
                          : own;
  }
  if (result > 0) return reduction;
  // A step may add its loss up in a narrower dtype than the model's.
  for (const RankPart& loss : ranks_.losses)
    reduction.dtype =
        std::ranges::max(reduction.dtype, loss.dtype, {}, EpsilonOf);
  return reduction;
}

std::vector<Expectation> Reference::Expect(const Results& results,
                                           at::ScalarType precision,
                                           bool with_floor) const {
  const std::vector<double> floors = Floors(results, precision);
  std::vector<Expectation> expectations;
  expectations.reserve(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    expectations.push_back(ExpectSums(results[i], ReductionOf(i, precision),
                                      with_floor ? floors[i] : 0));
  }
  return expectations;
}

bool Reference::Repeats(const Results& results, const Rerun& rerun) const {
  const Results again = rerun(CopyOfBatch(batch_));
  // The two runs are compared with a tolerance, because a GPU may add in
  // another order each time.
  std::vector<Expectation> expectations =
      Expect(results, precision_, /*with_floor=*/true);
  for (size_t i = 0; i < again.size(); ++i) {
    expectations[i].shape = {again[i].numel()};
    if (FindDivergence(expectations[i], {{.values = again[i]}}, world_))
      return false;
  }
  return true;
}

Divergences Reference::CompareWithNoise(const Results& results,
                                        const Rerun& rerun) {
  const std::vector<double> floors = Floors(results, precision_);
  std::vector<Noise> noises;
  noises.reserve(results.size());
  for (size_t i = 0; i < results.size(); ++i)
    noises.emplace_back(results[i], ReductionOf(i, precision_), floors[i]);
  for (int probe = 0; probe < kPartProbes; ++probe) {
    Results part;
    try {
      part =
          rerun(PartRepeated(CopyOfBatch(batch_), std::max(world_, 2), probe));
    } catch (const std::exception&) {
      break;  // The user's loss does not accept an arbitrary choice of rows.
    }
    for (size_t i = 0; i < part.size(); ++i) noises[i].ObservePart(part[i]);
  }

  const std::vector<at::Tensor> values = CopiesOf(parameters_);
  const int rounds = IsNarrow(precision_) ? kRoundsIn16Bits : 1;
  Divergences divergences;
  for (int probe = 0; probe < rounds * kPerturbationsPerRound; ++probe) {
    Assign(parameters_,
           Perturbed(values, precision_, probe, /*of_batch=*/false));
    const Results perturbed = rerun(
        Perturbed(CopyOfBatch(batch_), precision_, probe, /*of_batch=*/true));
    for (size_t i = 0; i < perturbed.size(); ++i)
      noises[i].ObservePerturbed(perturbed[i]);
    if ((probe + 1) % kPerturbationsPerRound != 0) continue;
    std::vector<Expectation> expectations(noises.size());
    std::ranges::transform(noises, expectations.begin(), &Noise::Widened);
    divergences = CompareResults(std::move(expectations));
    if (divergences.empty()) break;
  }
  Assign(parameters_, values);
  return divergences;
}

Divergences Reference::CompareResults(
    std::vector<Expectation> expectations) const {
  Divergences divergences;
  const auto compare = [&](size_t result, std::string what,
                           const std::vector<RankPart>& parts) {
    expectations[result].reduced = result < FirstBuffer();
    if (auto divergence = FindDivergence(expectations[result], parts, world_))
      divergences.emplace_back(std::move(what), *std::move(divergence));
  };
  compare(0, "the ranks' mean loss", {ranks_.MeanLoss()});
  if (!divergences.empty()) divergences[0].second.ranks.clear();
  size_t result = 1;
  for (const Slot& slot : parameters_) {
    expectations[result].shape = slot.shape;
    compare(result++, absl::StrCat(kGradientOf, Quoted(slot.name)),
            ranks_.gradients.at(slot.name));
  }
  for (const Slot& slot : compared_.slots()) {
    expectations[result].shape = slot.shape;
    compare(result++, absl::StrCat(kTheBuffer, Quoted(slot.name)),
            ranks_.buffers.at(slot.name));
  }
  return divergences;
}

// The optimizer is given the ranks' gradients and not the reference's, because
// Adam would amplify a difference in their last bits to a whole step.
std::optional<Finding> Reference::Update(const std::string& when,
                                         const std::vector<bool>& reached) {
  std::vector<at::Tensor> before;
  for (size_t i = 0; i < stepped_.size(); ++i) {
    at::Tensor& stepped = stepped_[i].tensor;
    stepped.detach().copy_(parameters_[i].tensor.detach());
    before.push_back(Row(stepped));
    const at::Tensor gradient =
        Assemble(ranks_.gradients.at(stepped_[i].name), before.back());
    stepped.mutable_grad() =
        reached[i]
            ? at::empty_like(stepped).copy_(gradient.view(stepped.sizes()))
            : at::Tensor();
  }
  optimizer_->step();
  Divergences divergences;
  for (size_t i = 0; i < stepped_.size(); ++i) {
    const at::Tensor after = Row(stepped_[i].tensor);
    if (!after.isfinite().all().item<bool>()) {
      return Finding{
          Kind::kError,
          absl::StrCat(when, ", the update of ", Quoted(stepped_[i].name),
                       " is not finite in one process"),
          stepped_[i].tensor.scalar_type() == at::kHalf
              ? "In float16, a small epsilon such as Adam's default is zero."
              : ""};
    }
    CompareAndAdopt(parameters_[i], before[i], after, ranks_.parameters,
                    divergences);
  }
  return ReportDivergences(
      when, divergences,
      absl::StrCat(
          "The loss and the gradients agree.",
          ranks_.changed_before_update
              ? " The step itself changes the parameters. Leave the optimizer "
                "to the check, or give yours as Scheme::update."
              : ""));
}

// Compares the ranks' update of a parameter with the change from `before` to
// `after`, or their value with `after` if `before` is undefined. Also copies
// the ranks' value into the reference's parameter.
void Reference::CompareAndAdopt(const Slot& slot, const at::Tensor& before,
                                const at::Tensor& after,
                                const PartsByName& parameters,
                                Divergences& divergences) {
  std::vector<RankPart> parts = parameters.at(slot.name);
  slot.tensor.detach().copy_(Assemble(parts, after).view(slot.shape));
  at::ScalarType dtype = slot.tensor.scalar_type();
  for (RankPart& part : parts) {
    if (part.dtype == options_.precision)
      dtype = std::ranges::max(dtype, part.dtype, {}, EpsilonOf);
    if (before.defined()) part.values = part.values - part.Select(before);
  }
  Expectation expectation =
      ExpectUpdate(before.defined() ? before : after, after, dtype);
  expectation.shape = slot.shape;
  if (!before.defined()) expectation.values = after;
  if (auto divergence = FindDivergence(expectation, parts, world_)) {
    divergences.emplace_back(
        (before.defined() ? "the update of " : "the value of ") +
            Quoted(slot.name),
        *std::move(divergence));
  }
}

}  // namespace lockstep::internal::inline expect
