// The course of a parity check. Every rank runs the scheme in a SchemeRunner,
// and the lowest also runs the Reference and compares the two.

#include "lockstep/expect/parity.h"

#include <algorithm>
#include <utility>

#include "ATen/ATen.h"
#include "lockstep/expect/internal/parity/participants.h"
#include "lockstep/expect/internal/parity/reference.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/expect/internal/parity/scheme_runner.h"
#include "lockstep/expect/internal/parity/shares.h"
#include "lockstep/expect/internal/parity/training_step.h"
#include "lockstep/expect/replicated.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/parallel/sharded_access.h"

namespace lockstep::internal::inline expect {
namespace {

constexpr std::string_view kCall = "EXPECT_PARITY()";

CheckResult RequireSameSteps(const ParityOptions& options,
                             const Participants& participants) {
  participants.Meet();
  CheckResult result = CheckAcrossRanks(Relation::kReplicated, "options.steps",
                                        options.steps, participants.ranks());
  if (result) result->kind = Kind::kError;
  return result;
}

}  // namespace

CheckResult RunParity(const std::function<BoundModel()>& make,
                      const Batches& batches, const ParityOptions& options) {
  AssignmentFor(kCall);
  const Participants participants(kCall, options.ranks.internal_ranks());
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
  std::optional<Reference> reference;
  if (CheckResult result = participants.OnLeader([&] {
        reference.emplace(make(), options, std::ssize(participants.ranks()));
        return reference->TakeValuesOf(*given.module);
      })) {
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
  CheckResult result = participants.OnLeader([&] {
    return reference->Begin(
        ReadStep(placements, placements, participants.ranks()),
        scheme->has_own_update());
  });
  for (int step = 1; step <= options.steps && !result; ++step) {
    const Batch batch = participants.Broadcast(batches[step - 1]);
    shares.NoteIfSplitBefore(batch);
    const RandomState random;
    ModelState own;
    shares.During([&] { own = scheme->Step(CopyOfBatch(batch), options); });
    const std::vector<ModelState> sent = participants.Gather(own);
    result = participants.OnLeader([&] {
      return reference->Step(step, batch, random,
                             ReadStep(sent, placements, participants.ranks()));
    });
  }
  return result ? result : participants.FirstFinding(shares.FindEqualShares());
}

}  // namespace lockstep::internal::inline expect
