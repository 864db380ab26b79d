#include "lockstep/expect/reference.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/leaves.h"
#include "lockstep/expect/rounding.h"
#include "lockstep/parallel/sharded_access.h"
#include "lockstep/process/text.h"
#include "torch/optim/sgd.h"

namespace lockstep::internal {
namespace {

constexpr size_t kMaxOthersShown = 8;

// How often the reference runs again, on nudged values, before it reports.
constexpr int kProbes = 16;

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
  for (size_t i = 0; i < slots.size(); ++i)
    slots[i].tensor.detach().copy_(values[i]);
}

// `what` comes before the parameter's name.
std::optional<Finding> FindGap(const Slot& slot, const Holdings& holdings,
                               const char* what) {
  const std::string start = "before step 1, no rank has ";
  if (!holdings.contains(slot.name)) {
    return Finding{Kind::kParity, start + "the parameter " + Quoted(slot.name),
                   "Names must be those of the plain model."};
  }
  std::vector<Held> ones = holdings.at(slot.name);
  for (Held& held : ones) held.values = at::ones_like(held.values);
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
  precision_ = options.precision.value_or(at::kDouble);
  for (const Slot& slot : parameters_) {
    precision_ =
        std::ranges::max(precision_, slot.tensor.scalar_type(), {}, EpsilonOf);
  }
}

std::optional<Finding> Reference::TakeValuesOf(const torch::nn::Module& twin) {
  for (const Slot& theirs : SlotsOf(twin)) {
    for (const Slot& ours : parameters_) {
      if (theirs.is_buffer || !ours.tensor.is_alias_of(theirs.tensor)) continue;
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

std::optional<Finding> Reference::Begin(const RanksStep& ranks,
                                        bool own_update) {
  stepped_ = parameters_;
  for (Slot& slot : stepped_) {
    if (auto gap = FindGap(slot, ranks.parameters, "")) return gap;
    if (auto gap = FindGap(slot, ranks.gradients, "the gradient of "))
      return gap;
    // Such an update may have master weights, and Adam cannot work in float16.
    if (own_update &&
        EpsilonOf(slot.tensor.scalar_type()) > EpsilonOf(at::kFloat)) {
      slot.tensor = slot.tensor.detach().to(at::kFloat).requires_grad_();
    }
  }
  optimizer_ = OptimizerFor(stepped_, options_);

  Divergences divergences;
  for (const Slot& slot : parameters_) {
    FollowRanks(slot, {}, Row(slot.tensor), ranks.parameters, divergences);
  }
  return Report("before step 1", divergences, "The set-up has changed it.");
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
  reached.reserve(parameters_.size());
  for (const Slot& slot : parameters_)
    reached.push_back(slot.tensor.grad().defined());

  std::vector<Expectation> expectations = Expect(results, ranks.losses);
  Divergences divergences = CompareResults(expectations, ranks);
  bool repeatable = true;
  if (!divergences.empty()) {
    repeatable = AllowForNoise(random, buffers, expectations);
    divergences = CompareResults(expectations, ranks);
  }
  const std::string when =
      absl::StrCat("in step ", step, " of ", options_.steps);
  if (divergences.empty()) return Update(when, reached, ranks);

  const bool loss = divergences[0].second.ranks.empty();
  std::string closing = absl::StrCat(
      loss ? "The step must return a loss whose mean over the ranks is the "
             "whole batch's. "
           : "The loss agrees. ",
      parameters_.size() - divergences.size() + (loss ? 1 : 0), " of the ",
      parameters_.size(), " gradients agree, to within the rounding of ",
      c10::getDtypeNames(precision_).first, ".");
  if (drew)
    closing +=
        "\nThe model draws random numbers, as dropout does, which differ on a "
        "part of the batch.";
  if (!repeatable)
    closing +=
        "\nIn one process, a second call of the loss gives another result.";
  if (Device().is_cuda() && precision_ == at::kFloat) {
    closing +=
        "\nIf the model uses TF32, as convolutions do by default, set the "
        "precision to at::kHalf.";
  }
  return Report(when, divergences, closing);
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

std::vector<Expectation> Reference::Expect(
    const Results& results, const std::vector<Held>& losses) const {
  int64_t terms = 1;
  for (const at::Tensor& tensor : batch_)
    terms = std::max(terms, tensor.defined() ? tensor.numel() : 0);
  double largest_gradient = 0;
  for (size_t i = 1; i < results.size(); ++i)
    largest_gradient = std::max(largest_gradient, Largest(results[i]));
  const Reduction reduction = {precision_, terms, world_};
  // A step may add its loss up in a narrower dtype than the model's.
  Reduction of_loss = reduction;
  for (const Held& loss : losses)
    of_loss.dtype = std::ranges::max(of_loss.dtype, loss.dtype, {}, EpsilonOf);
  std::vector<Expectation> expectations = {ExpectSums(results[0], 0, of_loss)};
  for (size_t i = 0; i < parameters_.size(); ++i) {
    expectations.push_back(
        ExpectSums(results[i + 1], largest_gradient, reduction));
    expectations.back().shape = parameters_[i].shape;
  }
  return expectations;
}

// Returns false, and allows nothing, if the results change without a nudge.
bool Reference::AllowForNoise(const RandomState& random,
                              const std::vector<at::Tensor>& buffers,
                              std::vector<Expectation>& expectations) {
  Assign(buffers_, buffers);
  const Results again = Compute(CopyOfBatch(batch_), random);
  for (size_t i = 0; i < again.size(); ++i) {
    if (FindDivergence(expectations[i], {{.values = again[i]}}, world_))
      return false;
  }
  const std::vector<at::Tensor> values = CopiesOf(parameters_);
  const std::vector<at::Tensor> later_buffers = CopiesOf(buffers_);
  std::vector<Noise> noises(expectations.begin(), expectations.end());
  for (int probe = 0; probe < kProbes; ++probe) {
    Assign(parameters_, Nudged(values, precision_, probe, /*of_batch=*/false));
    Assign(buffers_, buffers);
    const Results results = Compute(
        Nudged(CopyOfBatch(batch_), precision_, probe, /*of_batch=*/true),
        random);
    for (size_t i = 0; i < results.size(); ++i) noises[i].Observe(results[i]);
  }
  Assign(parameters_, values);
  Assign(buffers_, later_buffers);
  std::ranges::transform(noises, expectations.begin(), &Noise::Widened);
  return true;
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
std::optional<Finding> Reference::Update(const std::string& when,
                                         const std::vector<bool>& reached,
                                         const RanksStep& ranks) {
  std::vector<at::Tensor> before;
  for (size_t i = 0; i < stepped_.size(); ++i) {
    at::Tensor& stepped = stepped_[i].tensor;
    stepped.detach().copy_(parameters_[i].tensor.detach());
    before.push_back(Row(stepped));
    const at::Tensor gradient =
        Assemble(ranks.gradients.at(stepped_[i].name), before.back());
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
          "In float16, Adam's default epsilon is zero."};
    }
    FollowRanks(parameters_[i], before[i], after, ranks.parameters,
                divergences);
  }
  return Report(when, divergences, "The loss and the gradients agree.");
}

// Compares the change from `before` to `after`, or just `after` if there is no
// `before`. Then takes the ranks' values.
void Reference::FollowRanks(const Slot& slot, const at::Tensor& before,
                            const at::Tensor& after, const Holdings& parameters,
                            Divergences& divergences) {
  std::vector<Held> helds = parameters.at(slot.name);
  slot.tensor.detach().copy_(Assemble(helds, after).view(slot.shape));
  at::ScalarType dtype = slot.tensor.scalar_type();
  for (Held& held : helds) {
    if (held.dtype == options_.precision)
      dtype = std::ranges::max(dtype, held.dtype, {}, EpsilonOf);
    if (before.defined()) held.values = held.values - held.Select(before);
  }
  Expectation expectation =
      ExpectUpdate(before.defined() ? before : after, after, dtype);
  expectation.shape = slot.shape;
  if (!before.defined()) expectation.values = after;
  if (auto divergence = FindDivergence(expectation, helds, world_)) {
    divergences.emplace_back(
        (before.defined() ? "the update of " : "the value of ") +
            Quoted(slot.name),
        *std::move(divergence));
  }
}

}  // namespace lockstep::internal
