#include "lockstep/expect/internal/parity/evidence.h"

#include <algorithm>
#include <exception>

#include "ATen/ATen.h"
#include "absl/strings/match.h"
#include "lockstep/expect/internal/parity/shares.h"
#include "torch/nn/module.h"

namespace lockstep::internal::inline expect {
namespace {

bool HasBatchNormInTraining(const torch::nn::Module& root) {
  return std::ranges::any_of(Walk(root), [](const Submodule& submodule) {
    return submodule.module->is_training() &&
           absl::StrContains(submodule.module->name(), "BatchNorm");
  });
}

// Whether the ranks' mean loss is what the reference gets when it takes each
// rank's share of the batch separately.
bool IsMeanOverShares(const FailedStep& step, const RanksStep& ranks) {
  const int world = step.loss_reduction.ranks;
  at::Tensor mean = at::zeros({1}, at::kDouble);
  try {
    for (int rank = 0; rank < world; ++rank)
      mean +=
          step.loss_on(CopyOfBatch(ShareOf(step.batch, world, rank))) / world;
  } catch (const std::exception&) {
    return false;  // The user's loss does not accept a part of the batch.
  }
  return !FindDivergence(ExpectSums(mean, step.loss_reduction),
                         {ranks.MeanLoss()}, world);
}

}  // namespace

void CollectEvidence(const FailedStep& step, const RanksStep& ranks,
                     const Divergences& divergences, Evidence& evidence) {
  const int world = step.loss_reduction.ranks;
  const Batch& batch = step.batch;
  const bool has_rows =
      !batch.empty() && batch[0].defined() && batch[0].dim() > 0;
  evidence.gradients = step.parameters.size();
  evidence.precision = step.precision;
  evidence.rows = has_rows ? batch[0].size(0) : world;
  evidence.world = world;
  evidence.has_batch_norm = HasBatchNormInTraining(step.model);
  evidence.on_gpu = Device().is_cuda();

  evidence.off_in_few_elements = true;
  for (const auto& [what, divergence] : divergences) {
    if (what.starts_with(kGradientOf)) {
      ++evidence.gradients_that_differ;
      evidence.off_in_few_elements &= divergence.in_few_elements;
    } else if (what.starts_with(kTheBuffer)) {
      ++evidence.buffers_that_differ;
    } else {
      evidence.loss_differs = true;
    }
  }
  for (const RankPart& loss : ranks.losses) {
    if (!loss.values.isfinite().item<bool>())
      evidence.ranks_with_loss_not_finite.push_back(loss.rank);
  }

  evidence.ranks_have_gradients = false;
  for (size_t i = 0; i < step.parameters.size(); ++i) {
    const std::vector<RankPart>& parts =
        ranks.gradients.at(step.parameters[i].name);
    const at::Tensor theirs = Assemble(parts, step.gradients[i]);
    constexpr int64_t kEnoughToTell = 8;
    evidence.has_digits_of_16_bits |=
        theirs.numel() >= kEnoughToTell && HasDigitsOf16Bits(theirs, world) &&
        !HasDigitsOf16Bits(step.gradients[i], world);
    for (const RankPart& part : parts)
      evidence.ranks_have_gradients |= part.values.ne(0).any().item<bool>();
  }
  evidence.loss_is_mean_over_shares =
      evidence.loss_differs && IsMeanOverShares(step, ranks);
}

}  // namespace lockstep::internal::inline expect
