// What every rank does in a parity check. The lowest also has the Reference.

#include "lockstep/expect/parity.h"

#include <algorithm>
#include <utility>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/reference.h"
#include "lockstep/expect/replicated.h"
#include "lockstep/harness/rank.h"
#include "lockstep/harness/rank_link.h"
#include "lockstep/parallel/sharded_access.h"
#include "torch/csrc/jit/serialization/pickle.h"
#include "torch/optim/optimizer.h"

namespace lockstep {
namespace internal {
namespace {

constexpr std::string_view kCall = "EXPECT_PARITY()";

// The ranks of one check.
class Party {
 public:
  explicit Party(std::vector<int> ranks) : ranks_(std::move(ranks)) {}

  const std::vector<int>& ranks() const { return ranks_; }
  bool leads() const { return Rank() == ranks_[0]; }

  // The leader gets the `tensors` of each rank.
  std::vector<ModelState> Collect(const ModelState& tensors) const {
    std::vector<ModelState> all;
    for (const std::string& bytes :
         Exchange(kCall, ranks_, Pack(tensors), leads()))
      all.push_back(Unpack(bytes));
    return all;
  }

  // All get the leader's.
  ModelState Spread(const ModelState& tensors) const {
    return Unpack(Exchange(kCall, ranks_, leads() ? Pack(tensors) : "")[0]);
  }

  // All get the finding of the lowest rank that has one.
  CheckResult Agree(const std::optional<Finding>& finding) const {
    for (const std::string& message :
         Exchange(kCall, ranks_, finding ? ToMessage(*finding) : "")) {
      if (!message.empty()) return message;
    }
    return std::nullopt;
  }

 private:
  static std::string Pack(const ModelState& tensors) {
    c10::Dict<std::string, at::Tensor> dict;
    for (const auto& [name, tensor] : tensors) dict.insert(name, tensor);
    const std::vector<char> bytes = torch::jit::pickle_save(dict);
    return {bytes.begin(), bytes.end()};
  }

  static ModelState Unpack(const std::string& bytes) {
    ModelState tensors;
    for (const auto& entry :
         torch::jit::pickle_load({bytes.begin(), bytes.end()})
             .toGenericDict()) {
      tensors[entry.key().toStringRef()] = entry.value().toTensor();
    }
    return tensors;
  }

  const std::vector<int> ranks_;
};

at::Tensor CopyOf(const at::Tensor& tensor) {
  return PlainElements(tensor).clone();
}

// This rank's share of the scheme under test. What it sends has keys of a word,
// a space and the parameter's name.
class Trainee {
 public:
  // `start` has the reference's values.
  Trainee(BoundModel given, const ModelState& start)
      : given_(std::move(given)) {
    SetState(*given_.module, start);
    for (const Slot& slot : SlotsOf(*given_.module))
      given_tensors_.push_back(slot.tensor);
    scheme_ = given_.distribute();
    TORCH_CHECK(scheme_.step, "EXPECT_PARITY: the Scheme has no step");
    slots_ = SlotsOf(scheme_.model ? *scheme_.model : *given_.module);
  }

  // Finds where this rank's elements are in the whole, and gives a model of the
  // scheme's own its values.
  std::optional<Finding> Locate(const ModelState& start, ModelState& places) {
    for (const Slot& slot : slots_) {
      const std::string has = absl::StrCat("before step 1, rank ", Rank(),
                                           " has ", Quoted(slot.name));
      if (!start.contains(slot.name)) {
        if (slot.is_buffer) continue;
        return Finding{Kind::kParity, has + ", which one process lacks",
                       "Names must be those of the plain model. If that has it "
                       "tied to another, the tie was lost."};
      }
      const at::Tensor& whole = start.at(slot.name);
      const at::Tensor positions =
          scheme_.part ? PositionsOf(slot.name, whole) : at::Tensor();
      const at::Tensor part =
          positions.defined() ? whole.take(positions) : whole;
      if (part.sizes() != slot.shape) {
        return Finding{
            Kind::kParity,
            c10::str(has, " in the shape ", at::IntArrayRef(slot.shape),
                     ", and should have ", part.sizes()),
            "Scheme::part must say which part of the whole each rank has."};
      }
      if (std::ranges::none_of(given_tensors_, [&](const at::Tensor& each) {
            return each.is_same(slot.tensor);
          })) {
        slot.tensor.detach().copy_(CutToSlot(slot, part));
      }
      if (slot.is_buffer) continue;
      places["value " + slot.name] = CopyOf(slot.tensor);
      places["start " + slot.name] =
          at::scalar_tensor(slot.held.start, at::kLong);
      if (positions.defined())
        places["positions " + slot.name] = CopyOf(CutToSlot(slot, positions));
    }
    std::erase_if(slots_, [](const Slot& slot) { return slot.is_buffer; });
    return std::nullopt;
  }

  ModelState Step(const Batch& batch, const ParityOptions& options) {
    if (!scheme_.update && !optimizer_)
      optimizer_ = OptimizerFor(slots_, options);
    if (optimizer_) optimizer_->zero_grad();
    ModelState results;
    if (const at::Tensor loss = scheme_.step(batch); loss.defined()) {
      TORCH_CHECK(loss.numel() == 1,
                  "EXPECT_PARITY: the step must return one number, not ",
                  TypeText(loss));
      results["loss"] = CopyOf(loss);
    }
    ModelState elsewhere =
        scheme_.gradients ? scheme_.gradients() : ModelState();
    for (const Slot& slot : slots_) {
      const at::Tensor gradient =
          scheme_.gradients ? elsewhere[slot.name] : slot.tensor.grad();
      TORCH_CHECK(
          !gradient.defined() || gradient.sizes() == slot.tensor.sizes(),
          "EXPECT_PARITY: ", Quoted(slot.name), " is ", TypeText(slot.tensor),
          ", and its gradient is ", TypeText(gradient));
      results["gradient " + slot.name] =
          CopyOf(gradient.defined() ? gradient : at::zeros_like(slot.tensor));
    }
    optimizer_ ? static_cast<void>(optimizer_->step()) : scheme_.update();
    // A layer that was replaced would be compared as it was.
    for (const Slot& slot :
         SlotsOf(scheme_.model ? *scheme_.model : *given_.module)) {
      if (!slot.is_buffer) results["value " + slot.name] = CopyOf(slot.tensor);
    }
    return results;
  }

 private:
  at::Tensor PositionsOf(const std::string& name,
                         const at::Tensor& whole) const {
    const at::Tensor positions = scheme_.part(
        name, at::arange(whole.numel(), at::kLong).view(whole.sizes()));
    TORCH_CHECK(
        positions.defined() && positions.scalar_type() == at::kLong &&
            (positions.ge(0) & positions.lt(whole.numel())).all().item<bool>(),
        "EXPECT_PARITY: Scheme::part must return elements of what it is given, "
        "and did not for ",
        Quoted(name));
    return positions.cpu();
  }

  const BoundModel given_;
  std::vector<at::Tensor> given_tensors_;
  Scheme scheme_;
  std::vector<Slot> slots_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

// What the ranks `sent` under `word`, at the `places` that they sent at first.
Holdings HoldingsOf(std::string_view word, const std::vector<ModelState>& sent,
                    const std::vector<ModelState>& places,
                    const std::vector<int>& ranks) {
  Holdings holdings;
  constexpr std::string_view kStart = "start ";
  for (size_t i = 0; i < ranks.size(); ++i) {
    for (const auto& [key, start] : places[i]) {
      if (!key.starts_with(kStart)) continue;
      const std::string name = key.substr(kStart.size());
      const auto values = sent[i].find(absl::StrCat(word, " ", name));
      TORCH_CHECK(
          values != sent[i].end() &&
              values->second.numel() == places[i].at("value " + name).numel(),
          "EXPECT_PARITY: a step has changed the shape of ", Quoted(name),
          " on rank ", ranks[i],
          ". Split the model in a set-up, which returns a Scheme");
      const auto positions = places[i].find("positions " + name);
      holdings[name].push_back({.rank = ranks[i],
                                .positions = positions == places[i].end()
                                                 ? at::Tensor()
                                                 : positions->second,
                                .start = start.item<int64_t>(),
                                .values = Widen(values->second),
                                .dtype = values->second.scalar_type()});
    }
  }
  return holdings;
}

RanksStep RanksStepOf(const std::vector<ModelState>& sent,
                      const std::vector<ModelState>& places,
                      const std::vector<int>& ranks) {
  RanksStep step = {.gradients = HoldingsOf("gradient", sent, places, ranks),
                    .parameters = HoldingsOf("value", sent, places, ranks)};
  for (const ModelState& each : sent) {
    if (each.contains("loss"))
      step.losses.push_back({.values = Widen(each.at("loss"))});
  }
  return step;
}

CheckResult RequireSameTask(const Batch& batch, const ParityOptions& options,
                            const Party& party) {
  CheckResult result =
      CheckAcrossRanks(Wanted::kReplicated, "batch", batch, party.ranks());
  if (!result)
    result = CheckAcrossRanks(Wanted::kReplicated, "options.steps",
                              options.steps, party.ranks());
  if (!result) return std::nullopt;
  Finding finding = *ParseFinding(*result);
  finding.kind = Kind::kError;
  finding.details +=
      "\nGive EXPECT_PARITY the whole batch on every rank. The step takes its "
      "own rows.";
  return ToMessage(finding);
}

}  // namespace

CheckResult RunParity(const std::function<BoundModel()>& make,
                      const Batch& batch, const ParityOptions& options) {
  AssignmentFor(kCall);
  const Party party(options.ranks.Resolve());
  if (party.ranks().empty()) return std::nullopt;
  TORCH_CHECK(options.steps > 0, "EXPECT_PARITY: steps is ", options.steps,
              ", and must be positive");
  TORCH_CHECK(!options.precision || EpsilonOf(*options.precision) > 0,
              "EXPECT_PARITY: the precision must be a floating dtype");
  if (CheckResult result = RequireSameTask(batch, options, party))
    return result;

  BoundModel given = make();
  TORCH_CHECK(
      given.module && UnitsOf(*given.module).empty(),
      "EXPECT_PARITY: the factory must return a plain model, for one process. "
      "Make the sharded one in a set-up, and return it as Scheme::model");
  // Only the leader does the reference's work, and must stay in step with the
  // others.
  const auto as_leader = [&](const auto& work) -> std::optional<Finding> {
    if (!party.leads()) return std::nullopt;
    const RandomState random;
    std::optional<Finding> finding = work();
    random.Restore();
    return finding;
  };
  std::optional<Reference> reference;
  if (CheckResult result = party.Agree(as_leader([&] {
        reference.emplace(make(), batch, options, std::ssize(party.ranks()));
        return reference->TakeValuesOf(*given.module);
      }))) {
    return result;
  }
  const ModelState start =
      party.Spread(party.leads() ? GatherState(*given.module) : ModelState());

  Trainee trainee(std::move(given), start);
  ModelState own_places;
  if (CheckResult result = party.Agree(trainee.Locate(start, own_places)))
    return result;
  const std::vector<ModelState> places = party.Collect(own_places);
  CheckResult result = party.Agree(as_leader([&] {
    return reference->Begin(HoldingsOf("value", places, places, party.ranks()));
  }));
  for (int step = 1; step <= options.steps && !result; ++step) {
    const RandomState random;
    const std::vector<ModelState> sent =
        party.Collect(trainee.Step(CopyOfBatch(batch), options));
    result = party.Agree(as_leader([&] {
      return reference->Step(step, random,
                             RanksStepOf(sent, places, party.ranks()));
    }));
  }
  return result;
}

}  // namespace internal

Batch OwnRows(const Batch& batch,
              const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  Batch rows = batch;
  for (at::Tensor& tensor : rows) {
    tensor = tensor.tensor_split(
        group ? group->getSize()
              : WorldSize())[group ? group->getRank() : Rank()];
  }
  return rows;
}

}  // namespace lockstep
