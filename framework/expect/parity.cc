// What every rank does in a parity check. The lowest also has the Reference.

#include "lockstep/expect/parity.h"

#include <algorithm>
#include <utility>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/reference.h"
#include "lockstep/expect/replicated.h"
#include "lockstep/expect/rounding.h"
#include "lockstep/expect/trainee.h"
#include "lockstep/harness/rank.h"
#include "lockstep/harness/rank_link.h"
#include "lockstep/parallel/sharded_access.h"
#include "torch/csrc/jit/serialization/pickle.h"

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

CheckResult RequireSameTask(const Batch& batch, const ParityOptions& options,
                            const Party& party) {
  // A rank that waits for the others is to be seen waiting in this check.
  Exchange(kCall, party.ranks(), "");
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
  const Party party(options.ranks.internal_ranks());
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
  if (CheckResult result = party.Agree(trainee.Locate())) return result;
  const std::vector<ModelState> places = party.Collect(trainee.Places());
  CheckResult result = party.Agree(as_leader([&] {
    return reference->Begin(ReadStep(places, places, party.ranks()),
                            trainee.has_own_update());
  }));
  for (int step = 1; step <= options.steps && !result; ++step) {
    const RandomState random;
    const std::vector<ModelState> sent =
        party.Collect(trainee.Step(CopyOfBatch(batch), options));
    result = party.Agree(as_leader([&] {
      return reference->Step(step, random,
                             ReadStep(sent, places, party.ranks()));
    }));
  }
  return result;
}

}  // namespace internal

Batch OwnRows(const Batch& batch,
              const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  Batch rows = batch;
  for (at::Tensor& tensor : rows) {
    if (!tensor.defined() || tensor.dim() == 0) continue;
    tensor = tensor.tensor_split(
        group ? group->getSize()
              : WorldSize())[group ? group->getRank() : Rank()];
  }
  return rows;
}

}  // namespace lockstep
