#include "lockstep/expect/internal/parity/parity_report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline expect {
namespace {

constexpr size_t kMaxOthersShown = 8;

std::string WhatAgrees(const Evidence& evidence) {
  return absl::StrCat(evidence.loss_differs ? "" : "The loss agrees. ",
                      "Gradients beyond the rounding of ",
                      c10::getDtypeNames(evidence.precision).first, ": ",
                      evidence.gradients_that_differ, " of ",
                      evidence.gradients, ".");
}

// Returns an empty string if the evidence does not explain the loss.
std::string WhyTheLossDiffers(const Evidence& evidence) {
  if (!evidence.ranks_with_loss_not_finite.empty()) {
    return absl::StrCat("The loss is not finite on ",
                        NameRanks(evidence.ranks_with_loss_not_finite), ".",
                        evidence.rows < evidence.world
                            ? " The batch has fewer rows than ranks."
                            : "");
  }
  if (evidence.gradients_that_differ == 0) {
    return "Only the returned loss is off. The step must return one whose mean "
           "over the ranks is the whole batch's.";
  }
  if (evidence.draws_random_numbers) {
    return "The model draws random numbers, as dropout does, and the ranks "
           "draw other ones than one process.";
  }
  if (!evidence.loss_is_mean_over_shares) return "";
  const std::string fact =
      "The ranks have the right loss for their own rows, but the mean of those "
      "is not the whole batch's. ";
  if (evidence.has_batch_norm)
    return fact + "Batch norm sees only the rank's own rows.";
  if (evidence.rows % evidence.world != 0)
    return fact + "They have unequal numbers of rows.";
  return fact +
         "So this loss does not weigh all rows alike, as when it counts "
         "tokens, or it is no mean of a term for each row.";
}

// Returns a hint about precision, or an empty string if nothing suggests
// rounding.
std::string WhatRoundingMayDo(const Evidence& evidence) {
  if (evidence.gradients_that_differ == 0) return "";
  if (IsNarrow(evidence.precision)) {
    return evidence.off_in_few_elements && !evidence.loss_differs
               ? "Only a few elements are off. In 16 bits a ReLU at its kink "
                 "can do that, so check in float32 too."
               : "";
  }
  if (!evidence.agrees_in_16_bits) return "";
  if (evidence.has_digits_of_16_bits) {
    return "The ranks' gradients have only the digits of a 16-bit dtype. If "
           "the scheme is meant to compute or send in one, set "
           "ParityOptions::precision.";
  }
  return evidence.on_gpu && !evidence.loss_is_mean_over_shares
             ? "The differences are small enough for TF32, which convolutions "
               "use by default. For that, set ParityOptions::precision to "
               "at::kHalf."
             : "";
}

}  // namespace

std::optional<Finding> ReportDivergences(const std::string& when,
                                         const Divergences& all,
                                         const std::string& closing) {
  if (all.empty()) return std::nullopt;
  const auto sentence = [](const auto& each) {
    const auto& [what, divergence] = each;
    return absl::StrCat(
        what,
        divergence.ranks.empty() ? "" : " on " + NameRanks(divergence.ranks),
        " ", divergence.predicate);
  };
  Finding finding = {
      Kind::kParity,
      absl::StrCat(when, when.empty() ? "" : ", ", sentence(all[0])),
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

std::string AdviceFor(const Evidence& evidence) {
  std::vector<std::string> lines = {WhatAgrees(evidence)};
  if (!evidence.ranks_have_gradients) {
    lines.emplace_back(
        "No rank has any gradient. Does the step call backward()? If it trains "
        "a model of its own, return that as Scheme::model.");
    return absl::StrJoin(lines, "\n");
  }
  if (evidence.loss_differs) lines.push_back(WhyTheLossDiffers(evidence));
  if (!evidence.repeatable) {
    lines.emplace_back(
        "In one process, a second call of the loss gives another result.");
  }
  lines.push_back(WhatRoundingMayDo(evidence));
  if (evidence.buffers_that_differ > 0) {
    lines.emplace_back(
        "If a buffer is meant to differ from one process's, name it in "
        "ParityOptions::ignored_buffers.");
  }
  std::erase(lines, "");
  return absl::StrJoin(lines, "\n");
}

}  // namespace lockstep::internal::inline expect
