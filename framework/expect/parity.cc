// The course of a parity check. Every rank runs the scheme in a SchemeRunner,
// and the lowest also runs the Reference and compares the two.

#include "lockstep/expect/parity.h"

#include <algorithm>
#include <utility>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "lockstep/expect/internal/parity/reference.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/expect/internal/parity/scheme_runner.h"
#include "lockstep/expect/internal/parity/shares.h"
#include "lockstep/expect/internal/parity/training_step.h"
#include "lockstep/expect/replicated.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/harness/rank.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/parallel/internal/tensor_conversions.h"
#include "lockstep/parallel/sharded_access.h"
#include "torch/csrc/jit/serialization/pickle.h"

namespace lockstep::internal::inline expect {
namespace {

constexpr std::string_view kCall = "EXPECT_PARITY()";

at::Tensor MovedTo(c10::Device device, const at::Tensor& tensor) {
  return tensor.detach()
      .to(device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true)
      .set_requires_grad(tensor.requires_grad());
}

// The ranks of one check, whose lowest is the leader. They exchange data
// through the supervisor, never through a process group. All of them must make
// each call, which blocks until they have.
class Participants {
 public:
  explicit Participants(std::vector<int> ranks) : ranks_(std::move(ranks)) {}

  const std::vector<int>& ranks() const { return ranks_; }
  bool is_leader() const { return Rank() == ranks_[0]; }

  // Returns the `tensors` of every rank on the leader, and nothing on the
  // others.
  std::vector<ModelState> Gather(const ModelState& tensors) const {
    std::vector<ModelState> all;
    for (const std::string& bytes :
         Exchange(kCall, ranks_, Pack(tensors), is_leader()))
      all.push_back(Unpack(bytes));
    return all;
  }

  // Returns the leader's `tensors` on every rank.
  ModelState Broadcast(const ModelState& tensors) const {
    return Unpack(Exchange(kCall, ranks_, is_leader() ? Pack(tensors) : "")[0]);
  }

  // Returns the leader's batch on every rank. A tensor that the leader has on a
  // GPU arrives on the receiver's own device.
  Batch Broadcast(const Batch& batch) const {
    ModelState tensors;
    for (size_t i = 0; is_leader() && i < batch.size(); ++i) {
      const std::string key = std::to_string(i);
      tensors["on gpu " + key] =
          at::scalar_tensor(batch[i].defined() && !batch[i].is_cpu());
      if (batch[i].defined()) tensors[key] = MovedTo(c10::kCPU, batch[i]);
    }
    tensors = Broadcast(tensors);
    if (is_leader()) return batch;
    Batch leaders;
    for (size_t i = 0; tensors.contains(absl::StrCat("on gpu ", i)); ++i) {
      const at::Tensor& tensor = tensors[std::to_string(i)];
      const bool has_own = i < batch.size() && batch[i].defined();
      leaders.push_back(
          tensors.at(absl::StrCat("on gpu ", i)).item<bool>()
              ? MovedTo(has_own ? batch[i].device() : Device(), tensor)
              : tensor);
    }
    return leaders;
  }

  // Returns, on every rank, the finding of the lowest rank that has one.
  CheckResult FirstFinding(const std::optional<Finding>& finding) const {
    for (const std::string& bytes : Exchange(kCall, ranks_, ToBytes(finding))) {
      if (CheckResult found = FromBytes<CheckResult>(bytes).value())
        return found;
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
    return TensorsOfDict(torch::jit::pickle_load({bytes.begin(), bytes.end()}));
  }

  const std::vector<int> ranks_;
};

CheckResult RequireSameSteps(const ParityOptions& options,
                             const Participants& participants) {
  // With this barrier first, a report shows a waiting rank in EXPECT_PARITY(),
  // and not in the EXPECT_REPLICATED() that follows.
  Exchange(kCall, participants.ranks(), "");
  CheckResult result = CheckAcrossRanks(Relation::kReplicated, "options.steps",
                                        options.steps, participants.ranks());
  if (result) result->kind = Kind::kError;
  return result;
}

}  // namespace

CheckResult RunParity(const std::function<BoundModel()>& make,
                      const Batches& batches, const ParityOptions& options) {
  AssignmentFor(kCall);
  const Participants participants(options.ranks.internal_ranks());
  if (participants.ranks().empty()) return std::nullopt;
  TORCH_CHECK(options.steps > 0, "EXPECT_PARITY: steps is ", options.steps,
              ", and must be positive");
  TORCH_CHECK(!options.precision || EpsilonOf(*options.precision) > 0,
              "EXPECT_PARITY: the precision must be a floating dtype");
  if (CheckResult result = RequireSameSteps(options, participants))
    return result;

  BoundModel given = make();
  TORCH_CHECK(
      given.module && UnitsOf(*given.module).empty(),
      "EXPECT_PARITY: the factory must return a plain model, for one process. "
      "Make the sharded one in a set-up, and return it as Scheme::model");
  // Only the leader does the reference's work. It restores its generators
  // afterwards, so that they stay in step with those of the other ranks.
  const auto as_leader = [&](const auto& work) -> std::optional<Finding> {
    if (!participants.is_leader()) return std::nullopt;
    const RandomState random;
    std::optional<Finding> finding = work();
    random.Restore();
    return finding;
  };
  std::optional<Reference> reference;
  if (CheckResult result = participants.FirstFinding(as_leader([&] {
        reference.emplace(make(), options, std::ssize(participants.ranks()));
        return reference->TakeValuesOf(*given.module);
      }))) {
    return result;
  }
  const ModelState start = participants.Broadcast(
      participants.is_leader() ? GatherState(*given.module) : ModelState());

  ShareLog shares;
  std::optional<SchemeRunner> scheme;
  shares.During([&] { scheme.emplace(std::move(given), start); });
  if (CheckResult result = participants.FirstFinding(scheme->Locate()))
    return result;
  const std::vector<ModelState> placements =
      participants.Gather(scheme->Placements());
  CheckResult result = participants.FirstFinding(as_leader([&] {
    return reference->Begin(
        ReadStep(placements, placements, participants.ranks()),
        scheme->has_own_update());
  }));
  for (int step = 1; step <= options.steps && !result; ++step) {
    const Batch batch = participants.Broadcast(batches[step - 1]);
    shares.NoteIfSplitBefore(batch);
    const RandomState random;
    ModelState own;
    shares.During([&] { own = scheme->Step(CopyOfBatch(batch), options); });
    const std::vector<ModelState> sent = participants.Gather(own);
    result = participants.FirstFinding(as_leader([&] {
      return reference->Step(step, batch, random,
                             ReadStep(sent, placements, participants.ranks()));
    }));
  }
  return result ? result : participants.FirstFinding(shares.FindEqualShares());
}

}  // namespace lockstep::internal::inline expect
