// The part of Reference that investigates a failed step of a parity check, so
// that the report can name its likely cause.

#include <algorithm>
#include <exception>

#include "ATen/ATen.h"
#include "absl/strings/match.h"
#include "lockstep/expect/internal/parity/reference.h"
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

}  // namespace

bool Reference::IsMeanOverShares(const Rerun& rerun) const {
  const Reduction reduction = ReductionOf(0, precision_);
  at::Tensor mean = at::zeros({1}, at::kDouble);
  try {
    for (int rank = 0; rank < world_; ++rank)
      mean += rerun(CopyOfBatch(ShareOf(batch_, world_, rank)))[0] / world_;
  } catch (const std::exception&) {
    return false;  // The user's loss does not accept a part of the batch.
  }
  return !FindDivergence(ExpectSums(mean, reduction), {ranks_.MeanLoss()},
                         world_);
}

void Reference::CollectEvidence(const Results& results, const Rerun& rerun,
                                const Divergences& divergences,
                                Evidence& evidence) const {
  evidence.agrees_in_16_bits =
      CompareResults(Expect(results, at::kBFloat16, /*with_floor=*/true))
          .empty();
  const bool has_rows =
      !batch_.empty() && batch_[0].defined() && batch_[0].dim() > 0;
  evidence.gradients = parameters_.size();
  evidence.precision = precision_;
  evidence.rows = has_rows ? batch_[0].size(0) : world_;
  evidence.world = world_;
  evidence.has_batch_norm = HasBatchNormInTraining(*model_.module);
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
  for (const RankPart& loss : ranks_.losses) {
    if (!loss.values.isfinite().item<bool>())
      evidence.ranks_with_loss_not_finite.push_back(loss.rank);
  }

  evidence.ranks_have_gradients = false;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const std::vector<RankPart>& parts =
        ranks_.gradients.at(parameters_[i].name);
    const at::Tensor theirs = Assemble(parts, results[1 + i]);
    constexpr int64_t kEnoughToTell = 8;
    evidence.has_digits_of_16_bits |=
        theirs.numel() >= kEnoughToTell && HasDigitsOf16Bits(theirs, world_) &&
        !HasDigitsOf16Bits(results[1 + i], world_);
    for (const RankPart& part : parts)
      evidence.ranks_have_gradients |= part.values.ne(0).any().item<bool>();
  }
  evidence.loss_is_mean_over_shares =
      evidence.loss_differs && IsMeanOverShares(rerun);
}

}  // namespace lockstep::internal::inline expect
