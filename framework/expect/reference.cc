#include "lockstep/expect/reference.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ATen/ATen.h"
#include "ATen/CPUGeneratorImpl.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/leaves.h"
#include "lockstep/parallel/sharded_access.h"
#include "lockstep/process/text.h"
#include "torch/optim/sgd.h"

namespace lockstep::internal {
namespace {

constexpr size_t kMaxOthersShown = 8;

// How often the reference runs again on nudged values, and how many times the
// largest change that it sees is put down to rounding.
constexpr int kProbePairs = 8;
constexpr double kProbeMargin = 2;
// A tensor whose scale wobbles more than this is only noise, as the gradient of
// a bias before a normalisation is.
constexpr double kMostFactorNoise = 0.25;

at::Tensor Row(const at::Tensor& tensor) {
  return Widen(Elements(tensor)).clone();
}

double Largest(const at::Tensor& row) {
  return row.numel() == 0 ? 0 : row.abs().max().item<double>();
}

at::Tensor ForEach(const at::Tensor& row, double value) {
  return at::full({1}, value, at::kDouble).expand(row.sizes());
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
  for (size_t i = 0; i < slots.size(); ++i)
    slots[i].tensor.detach().copy_(values[i]);
}

// Each element moved up or down by the least that `precision` can. Whole
// numbers of a batch stay, as they may be labels.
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

template <typename Divergences>
std::optional<Finding> Report(const std::string& when, const Divergences& all,
                              const std::string& closing) {
  if (all.empty()) return std::nullopt;
  const auto sentence = [](const auto& each) {
    const auto& [what, divergence] = each;
    return absl::StrCat(
        what,
        divergence.ranks.empty() ? "" : " on " + NameRanks(divergence.ranks),
        " ", divergence.predicate);
  };
  Finding finding = {Kind::kParity, absl::StrCat(when, ", ", sentence(all[0])),
                     all[0].second.details};
  if (all.size() > 1) finding.details += "Also:\n";
  for (size_t i = 1; i < all.size() && i <= kMaxOthersShown; ++i) {
    absl::StrAppend(&finding.details, "  ", sentence(all[i]), "\n");
  }
  if (all.size() > kMaxOthersShown + 1) {
    absl::StrAppend(&finding.details, "  and ",
                    all.size() - kMaxOthersShown - 1, " more\n");
  }
  finding.details += closing;
  return finding;
}

}  // namespace

RandomState::RandomState() {
  std::vector<c10::Device> devices = {c10::kCPU};
  if (!Device().is_cpu()) devices.push_back(Device());
  for (const c10::Device device : devices) {
    const at::Generator& generator =
        at::globalContext().defaultGenerator(device);
    saved_.emplace_back(generator, generator.get_state());
  }
}

void RandomState::Restore() const {
  for (const auto& [generator, state] : saved_)
    at::Generator(generator).set_state(state);
}

bool RandomState::IsCurrent() const {
  return std::ranges::all_of(saved_, [](const auto& each) {
    return each.first.get_state().equal(each.second);
  });
}

std::shared_ptr<torch::optim::Optimizer> OptimizerFor(
    const std::vector<Slot>& slots, const ParityOptions& options) {
  std::vector<at::Tensor> parameters;
  for (const Slot& slot : slots) {
    if (!slot.is_buffer) parameters.push_back(slot.tensor);
  }
  if (!options.optimizer) {
    return std::make_shared<torch::optim::SGD>(
        parameters, torch::optim::SGDOptions(0.01).momentum(0.9));
  }
  std::shared_ptr<torch::optim::Optimizer> optimizer =
      options.optimizer(parameters);
  TORCH_CHECK(optimizer, "EXPECT_PARITY: the options gave a null optimizer");
  return optimizer;
}

Batch CopyOfBatch(Batch batch) {
  for (at::Tensor& tensor : batch) {
    if (tensor.defined())
      tensor =
          tensor.detach().clone().set_requires_grad(tensor.requires_grad());
  }
  return batch;
}

Reference::Reference(BoundModel model, Batch batch,
                     const ParityOptions& options, int world)
    : model_(std::move(model)),
      batch_(std::move(batch)),
      options_(options),
      world_(world) {
  for (Slot& slot : SlotsOf(*model_.module))
    (slot.is_buffer ? buffers_ : parameters_).push_back(std::move(slot));
  optimizer_ = OptimizerFor(parameters_, options);
  precision_ = options.precision.value_or(at::kDouble);
  for (const Slot& slot : parameters_) {
    precision_ =
        std::ranges::max(precision_, slot.tensor.scalar_type(), {}, EpsilonOf);
  }
}

std::optional<Finding> Reference::TakeValuesOf(const torch::nn::Module& twin) {
  for (const Slot& theirs : SlotsOf(twin)) {
    for (const Slot& ours : parameters_) {
      if (!ours.tensor.is_alias_of(theirs.tensor)) continue;
      return Finding{
          Kind::kError,
          absl::StrCat("two models from the factory share ", Quoted(ours.name)),
          "It must make a new model each time, or the scheme is compared with "
          "itself."};
    }
  }
  SetState(*model_.module, GatherState(twin));
  return std::nullopt;
}

std::optional<Finding> Reference::Begin(const Holdings& parameters) {
  const auto finding = [](const std::string& sentence, const char* details) {
    return Finding{Kind::kParity, "before step 1, " + sentence, details};
  };
  for (const Slot& slot : parameters_) {
    std::vector<Held> ones = parameters.contains(slot.name)
                                 ? parameters.at(slot.name)
                                 : std::vector<Held>();
    for (Held& held : ones) held.values = at::ones_like(held.values);
    const at::Tensor missing =
        Assemble(ones, at::zeros_like(Row(slot.tensor))).eq(0).nonzero();
    if (ones.empty())
      return finding("no rank has the parameter " + Quoted(slot.name),
                     "Names must be those of the plain model.");
    if (missing.numel() > 0) {
      return finding(
          absl::StrCat("no rank has ", missing.numel(), " elements of ",
                       Quoted(slot.name), ", from ",
                       IndexText(missing[0].item<int64_t>(), slot.shape),
                       " on"),
          "The ranks' parts must cover the whole.");
    }
  }
  return Report("before step 1", FollowRanks({}, parameters),
                "The set-up has changed it.");
}

std::optional<Finding> Reference::Step(int step, const RandomState& random,
                                       const RanksStep& ranks) {
  const std::vector<at::Tensor> buffers = CopiesOf(buffers_);
  const Results results = Compute(CopyOfBatch(batch_), random);
  const bool drew = !random.IsCurrent();
  if (std::optional<Finding> useless = WhyUseless(step, results))
    return useless;
  if (ranks.losses.empty())
    return Finding{Kind::kError, "the step returned a loss on no rank"};
  std::vector<bool> reached;
  for (const Slot& slot : parameters_)
    reached.push_back(slot.tensor.grad().defined());

  std::vector<Expectation> expectations = Expect(results);
  Divergences divergences = CompareResults(expectations, ranks);
  if (!divergences.empty()) {
    AllowForRounding(random, buffers, expectations);
    divergences = CompareResults(expectations, ranks);
  }
  std::string closing;
  if (divergences.empty()) {
    divergences = Update(reached, ranks);
    closing = "The loss and the gradients agree.";
  } else {
    const bool loss = divergences[0].second.ranks.empty();
    closing = absl::StrCat(
        loss ? "The step must return a loss whose mean over the ranks is the "
               "whole batch's. "
             : "The loss agrees. ",
        parameters_.size() - divergences.size() + (loss ? 1 : 0), " of the ",
        parameters_.size(), " gradients agree, to within the rounding of ",
        c10::getDtypeNames(precision_).first, ".");
    if (drew)
      closing +=
          "\nThe model draws random numbers, as dropout does, which differ on "
          "a part of the batch.";
  }
  return Report(absl::StrCat("in step ", step, " of ", options_.steps),
                divergences, closing);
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
  return results;
}

std::optional<Finding> Reference::WhyUseless(int step,
                                             const Results& results) const {
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].isfinite().all().item<bool>()) continue;
    return Finding{Kind::kError,
                   absl::StrCat("in step ", step, ", ",
                                i == 0 ? "the loss"
                                       : "the gradient of " +
                                             Quoted(parameters_[i - 1].name),
                                " is not finite in one process, so there is "
                                "nothing to compare with")};
  }
  if (step > 1 ||
      std::any_of(results.begin() + 1, results.end(),
                  [](const at::Tensor& row) { return Largest(row) > 0; })) {
    return std::nullopt;
  }
  return Finding{
      Kind::kError,
      "all gradients are zero in one process, so any scheme would pass",
      "Does the loss use the model that it is given?"};
}

std::vector<Expectation> Reference::Expect(const Results& results) const {
  int64_t terms = 1;
  for (const at::Tensor& tensor : batch_)
    terms = std::max(terms, tensor.defined() ? tensor.numel() : 0);
  const double tolerance = RelativeTolerance(precision_, terms, world_);
  std::vector<Expectation> expectations;
  for (size_t i = 0; i < results.size(); ++i) {
    expectations.push_back(
        {.values = results[i],
         .shape = i == 0 ? std::vector<int64_t>() : parameters_[i - 1].shape,
         .allowed = ForEach(results[i], tolerance * Largest(results[i])),
         .allowed_factor = tolerance});
  }
  return expectations;
}

// No formula knows of sums that cancel, or of a ReLU at its kink. So we look at
// what the last bit of the parameters and the batch does to each tensor.
void Reference::AllowForRounding(const RandomState& random,
                                 const std::vector<at::Tensor>& buffers,
                                 std::vector<Expectation>& expectations) {
  const std::vector<at::Tensor> values = CopiesOf(parameters_);
  const std::vector<at::Tensor> later_buffers = CopiesOf(buffers_);
  std::vector<double> noise(expectations.size());
  std::vector<double> factor_noise(expectations.size());
  for (int probe = 0; probe < 2 * kProbePairs; ++probe) {
    Assign(parameters_, Nudged(values, precision_, probe, /*of_batch=*/false));
    Assign(buffers_, buffers);
    const Results results = Compute(
        Nudged(CopyOfBatch(batch_), precision_, probe, /*of_batch=*/true),
        random);
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].isfinite().all().item<bool>()) continue;
      const at::Tensor& expected = expectations[i].values;
      noise[i] = std::max(noise[i], Largest(results[i] - expected));
      factor_noise[i] =
          std::max(factor_noise[i],
                   std::abs(BestFactor(results[i], expected).value_or(1) - 1));
    }
  }
  Assign(parameters_, values);
  Assign(buffers_, later_buffers);
  for (size_t i = 0; i < expectations.size(); ++i) {
    Expectation& each = expectations[i];
    each.allowed = each.allowed + kProbeMargin * noise[i];
    *each.allowed_factor += kProbeMargin * factor_noise[i];
    if (factor_noise[i] > kMostFactorNoise) each.allowed_factor.reset();
  }
}

Reference::Divergences Reference::CompareResults(
    const std::vector<Expectation>& expectations,
    const RanksStep& ranks) const {
  Divergences divergences;
  Held mean = {.values = at::zeros({1}, at::kDouble)};
  for (const Held& loss : ranks.losses)
    mean.values = mean.values + loss.values / std::ssize(ranks.losses);
  if (std::optional<Divergence> divergence =
          FindDivergence(expectations[0], {mean}, world_)) {
    divergence->ranks.clear();
    divergences.emplace_back("the ranks' mean loss", *std::move(divergence));
  }
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const std::string& name = parameters_[i].name;
    if (auto divergence = FindDivergence(expectations[i + 1],
                                         ranks.gradients.at(name), world_)) {
      divergences.emplace_back("the gradient of " + Quoted(name),
                               *std::move(divergence));
    }
  }
  return divergences;
}

// With the ranks' own gradients: Adam would make a whole step of their last
// bits.
Reference::Divergences Reference::Update(const std::vector<bool>& reached,
                                         const RanksStep& ranks) {
  std::vector<at::Tensor> before;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    at::Tensor& parameter = parameters_[i].tensor;
    before.push_back(Row(parameter));
    const at::Tensor gradient =
        Assemble(ranks.gradients.at(parameters_[i].name), before.back());
    parameter.mutable_grad() =
        reached[i]
            ? at::empty_like(parameter).copy_(gradient.view(parameter.sizes()))
            : at::Tensor();
  }
  optimizer_->step();
  return FollowRanks(before, ranks.parameters);
}

// Compares the updates since `before`, or the values if that is empty. Then
// takes the ranks' values.
Reference::Divergences Reference::FollowRanks(
    const std::vector<at::Tensor>& before, const Holdings& parameters) {
  const bool updated = !before.empty();
  Divergences divergences;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Slot& slot = parameters_[i];
    std::vector<Held> helds = parameters.at(slot.name);
    const at::Tensor now = Row(slot.tensor);
    const at::Tensor from = updated ? before[i] : at::zeros_like(now);
    slot.tensor.detach().copy_(Assemble(helds, now).view(slot.shape));

    double epsilon = EpsilonOf(slot.tensor.scalar_type());
    for (Held& held : helds) {
      if (held.dtype == options_.precision)
        epsilon = std::max(epsilon, EpsilonOf(held.dtype));
      held.values = held.values - held.Select(from);
    }
    const at::Tensor change = now - from;
    // The last bit of the value, and half the digits of the step.
    const at::Tensor allowed =
        1.5 * epsilon * at::maximum(now.abs(), from.abs()) +
        (updated ? std::sqrt(epsilon) * Largest(change) : 0);
    if (auto divergence =
            FindDivergence({change, slot.shape, allowed}, helds, world_)) {
      divergences.emplace_back(
          (updated ? "the update of " : "the value of ") + Quoted(slot.name),
          *std::move(divergence));
    }
  }
  return divergences;
}

}  // namespace lockstep::internal
