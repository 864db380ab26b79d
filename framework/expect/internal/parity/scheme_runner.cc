#include "lockstep/expect/internal/parity/scheme_runner.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/internal/leaves.h"
#include "lockstep/expect/internal/parity/parity_report.h"
#include "lockstep/harness/rank.h"
#include "torch/optim/optimizer.h"

namespace lockstep::internal::inline expect {
namespace {

// The key of a tensor that is sent is one of the first three prefixes and its
// name. Placements() also sends that key behind each of the last two prefixes.
constexpr std::string_view kValues = "values ";
constexpr std::string_view kGradient = "gradient ";
constexpr std::string_view kBuffer = "buffer ";
constexpr std::string_view kStart = "start ";
constexpr std::string_view kPositions = "positions ";
// These keys are complete, and are followed by no name.
constexpr const char* kLoss = "loss";
constexpr const char* kChanged = "changed";

at::Tensor PositionsOf(const Scheme::Part& part, const std::string& name,
                       const at::Tensor& whole) {
  return PositionsOfPart([&](const at::Tensor& all) { return part(name, all); },
                         whole.sizes(), "EXPECT_PARITY", Quoted(name));
}

PartsByName PartsWithPrefix(std::string_view prefix,
                            const std::vector<ModelState>& sent,
                            const std::vector<ModelState>& placements,
                            const std::vector<int>& ranks) {
  PartsByName parts_by_name;
  for (size_t i = 0; i < ranks.size(); ++i) {
    for (const auto& [key, values] : sent[i]) {
      if (!key.starts_with(prefix)) continue;
      const auto positions = placements[i].find(absl::StrCat(kPositions, key));
      parts_by_name[key.substr(prefix.size())].push_back(
          {.rank = ranks[i],
           .positions = positions == placements[i].end() ? at::Tensor()
                                                         : positions->second,
           .start = placements[i].at(absl::StrCat(kStart, key)).item<int64_t>(),
           .values = Widen(values),
           .dtype = values.scalar_type()});
    }
  }
  return parts_by_name;
}

}  // namespace

at::Tensor SchemeRunner::Placement::ElementsOf(const at::Tensor& tensor,
                                               const std::string& what) const {
  TORCH_CHECK(!tensor.defined() || tensor.sizes() == shape,
              "EXPECT_PARITY: ", what, " is ", TypeText(tensor),
              ", and should have the shape ", at::IntArrayRef(shape),
              ". A Scheme must say how it splits tensors");
  const at::Tensor elements =
      PlainElements(tensor.defined() ? tensor : at::zeros(shape));
  return positions.defined() ? elements.masked_select(positions.flatten().ge(0))
                             : elements;
}

SchemeRunner::SchemeRunner(BoundModel given, const ModelState& start)
    : given_(std::move(given)), start_(start) {
  SetState(*given_.module, start);
  given_slots_ = SlotsOf(*given_.module);
  first_names_ = FirstNames(*given_.module);
  scheme_ = given_.distribute();
  TORCH_CHECK(scheme_.step, "EXPECT_PARITY: the Scheme has no step");
  if (!scheme_.model) scheme_.model = given_.module;
}

std::optional<Finding> SchemeRunner::Locate() {
  const std::vector<Slot> slots = SlotsOf(*scheme_.model);
  std::map<std::string, const Slot*> by_plain_name;
  std::vector<std::string> plain_names;
  for (const Slot& slot : slots) {
    plain_names.push_back(scheme_.plain_name ? scheme_.plain_name(slot.name)
                                             : slot.name);
    const auto [entry, is_new] =
        by_plain_name.emplace(plain_names.back(), &slot);
    if (is_new) continue;
    return Finding{
        Kind::kError,
        absl::StrCat("on rank ", Rank(), ", Scheme::plain_name gives ",
                     Quoted(entry->first), " for both ",
                     Quoted(entry->second->name), " and ", Quoted(slot.name))};
  }
  for (size_t i = 0; i < slots.size(); ++i) {
    // A stage of a pipeline may have a tied weight under its second name alone.
    std::string& name = plain_names[i];
    if (const auto first = first_names_.find(name);
        first != first_names_.end() && !by_plain_name.contains(first->second)) {
      name = first->second;
    }
    if (std::optional<Finding> finding = LocateSlot(slots[i], name))
      return finding;
  }
  return std::nullopt;
}

std::optional<Finding> SchemeRunner::LocateSlot(const Slot& slot,
                                                const std::string& name) {
  const std::string has =
      absl::StrCat("before step 1, rank ", Rank(), " has ", Quoted(slot.name),
                   scheme_.plain_name ? " as " + Quoted(name) : "");
  if (!start_.contains(name)) {
    if (slot.is_buffer) return std::nullopt;
    return first_names_.contains(name)
               ? Finding{Kind::kParity,
                         has + " apart from " + Quoted(first_names_.at(name)),
                         "In one process they are one weight. The tie was "
                         "lost."}
               : Finding{Kind::kParity, has + ", which one process lacks",
                         "Names must be those of the plain model. "
                         "Scheme::plain_name can map them."};
  }
  const at::Tensor& whole = start_.at(name);
  const at::Tensor positions =
      scheme_.part ? PositionsOf(scheme_.part, slot.name, whole) : at::Tensor();
  const at::Tensor part =
      positions.defined()
          ? whole.take(positions).masked_fill(positions.lt(0), 0)
          : whole;
  if (part.sizes() != slot.shape) {
    return Finding{
        Kind::kParity,
        c10::str(has, " in the shape ", at::IntArrayRef(slot.shape),
                 ", and should have ", part.sizes()),
        "Scheme::part must say which part of the whole each rank has."};
  }
  const bool is_given = std::ranges::any_of(
      given_slots_,
      [&](const Slot& each) { return each.tensor.is_same(slot.tensor); });
  if (scheme_.fill_model && !is_given)
    slot.tensor.detach().copy_(CutToSlot(slot, part));

  const Placement of_values = {
      slot.tensor.sizes().vec(),
      positions.defined() ? CutToSlot(slot, positions) : positions,
      slot.held.start};
  if (slot.is_buffer) {
    buffers_.push_back({slot, name, of_values});
    return std::nullopt;
  }
  Placement of_gradient = of_values;
  if (scheme_.gradient_part) {
    of_gradient.positions =
        PositionsOf(scheme_.gradient_part, slot.name, whole);
    of_gradient.shape = of_gradient.positions.sizes().vec();
  }
  parameters_.push_back({slot, name, of_values, of_gradient});
  return std::nullopt;
}

ModelState SchemeRunner::Placements() const {
  ModelState placements;
  const auto add = [&](const std::string& key, const Placement& placement,
                       const at::Tensor& tensor) {
    placements[key] = placement.ElementsOf(tensor, key);
    placements[absl::StrCat(kStart, key)] =
        at::scalar_tensor(placement.start, at::kLong);
    if (!placement.positions.defined()) return;
    placements[absl::StrCat(kPositions, key)] =
        placement.ElementsOf(placement.positions, key);
  };
  for (const Parameter& each : parameters_) {
    add(absl::StrCat(kValues, each.name), each.of_values, each.slot.tensor);
    add(absl::StrCat(kGradient, each.name), each.of_gradient, {});
  }
  for (const Parameter& each : buffers_)
    add(absl::StrCat(kBuffer, each.name), each.of_values, each.slot.tensor);
  return placements;
}

ModelState SchemeRunner::Step(const Batch& batch,
                              const ParityOptions& options) {
  if (!scheme_.update && !optimizer_)
    optimizer_ = OptimizerFor(SlotsOf(*scheme_.model), options);
  if (optimizer_) optimizer_->zero_grad();
  std::vector<at::Tensor> before;
  before.reserve(parameters_.size());
  for (const Parameter& each : parameters_)
    before.push_back(each.slot.tensor.detach().clone());
  ModelState results;
  if (const at::Tensor loss = scheme_.step(batch); loss.defined()) {
    TORCH_CHECK(loss.numel() == 1,
                "EXPECT_PARITY: the step must return one number, not ",
                TypeText(loss));
    results[kLoss] = PlainElements(loss);
  }
  for (size_t i = 0; optimizer_ && i < parameters_.size(); ++i) {
    const Slot& slot = parameters_[i].slot;
    TORCH_CHECK(slot.tensor.sizes() == before[i].sizes(),
                "EXPECT_PARITY: a step has changed the shape of ",
                Quoted(slot.name), ". Make a Sharded once, in a set-up");
    if (!slot.tensor.equal(before[i])) results[kChanged] = at::ones({});
  }
  for (const auto& [slot, name, of_values, unused] : buffers_) {
    // A buffer that has grown or shrunk, as a cache may, is taken to be whole.
    results[absl::StrCat(kBuffer, name)] =
        slot.tensor.sizes() == of_values.shape
            ? of_values.ElementsOf(slot.tensor, Quoted(slot.name))
            : PlainElements(slot.tensor);
  }
  ModelState elsewhere = scheme_.gradients ? scheme_.gradients() : ModelState();
  for (const auto& [slot, name, of_values, of_gradient] : parameters_) {
    results[absl::StrCat(kGradient, name)] = of_gradient.ElementsOf(
        scheme_.gradients ? elsewhere[slot.name] : slot.tensor.grad(),
        absl::StrCat(kGradientOf, Quoted(slot.name)));
  }
  optimizer_ ? static_cast<void>(optimizer_->step()) : scheme_.update();

  const std::vector<Slot> now = SlotsOf(*scheme_.model);
  for (const auto& [slot, name, of_values, of_gradient] : parameters_) {
    const auto found = std::ranges::find(now, slot.name, &Slot::name);
    TORCH_CHECK(found != now.end() && found->tensor.is_same(slot.tensor),
                "EXPECT_PARITY: a step has replaced ", Quoted(slot.name),
                ". Do that in a set-up");
    results[absl::StrCat(kValues, name)] =
        of_values.ElementsOf(slot.tensor, Quoted(slot.name));
  }
  return results;
}

RanksStep ReadStep(const std::vector<ModelState>& sent,
                   const std::vector<ModelState>& placements,
                   const std::vector<int>& ranks) {
  RanksStep step = {
      .gradients = PartsWithPrefix(kGradient, sent, placements, ranks),
      .parameters = PartsWithPrefix(kValues, sent, placements, ranks),
      .buffers = PartsWithPrefix(kBuffer, sent, placements, ranks)};
  for (size_t i = 0; i < ranks.size(); ++i) {
    step.changed_before_update |= sent[i].contains(kChanged);
    if (const auto loss = sent[i].find(kLoss); loss != sent[i].end()) {
      step.losses.push_back({.rank = ranks[i],
                             .values = Widen(loss->second),
                             .dtype = loss->second.scalar_type()});
    }
  }
  return step;
}

}  // namespace lockstep::internal::inline expect
