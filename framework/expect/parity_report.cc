#include "lockstep/expect/parity_report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/expect/rounding.h"
#include "lockstep/process/text.h"

namespace lockstep::internal {
namespace {

constexpr size_t kMaxOthersShown = 8;

std::string WhatAgrees(const Circumstances& step) {
  return absl::StrCat(step.loss_differs ? "" : "The loss agrees. ",
                      "Gradients beyond the rounding of ",
                      c10::getDtypeNames(step.precision).first, ": ",
                      step.gradients_that_differ, " of ", step.gradients, ".");
}

std::string WhyTheLossDiffers(const Circumstances& step) {
  if (!step.ranks_with_loss_not_finite.empty()) {
    return absl::StrCat("The loss is not finite on ",
                        NameRanks(step.ranks_with_loss_not_finite),
                        ". Are there fewer rows than ranks?");
  }
  std::string rule =
      "The step must return a loss whose mean over the ranks is the whole "
      "batch's.";
  if (step.gradients_that_differ == 0 || step.draws_random_numbers ||
      step.agrees_in_16_bits)
    return rule;
  return rule +
         " Do the ranks average over unequal numbers of rows or tokens, or "
         "normalise by their own rows, as batch norm does?";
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

std::string AdviceFor(const Circumstances& step) {
  std::vector<std::string> lines = {WhatAgrees(step)};
  if (!step.ranks_have_gradients) {
    lines.emplace_back(
        "No rank has any gradient. Does the step call backward()? If it trains "
        "a model of its own, return that as Scheme::model.");
    return absl::StrJoin(lines, "\n");
  }
  if (step.loss_differs) lines.push_back(WhyTheLossDiffers(step));
  if (step.draws_random_numbers) {
    lines.emplace_back(
        "The model draws random numbers, as dropout does, which differ on a "
        "part of the batch.");
  }
  if (!step.repeatable) {
    lines.emplace_back(
        "In one process, a second call of the loss gives another result.");
  }
  if (IsNarrow(step.precision)) {
    lines.emplace_back(
        "If only a few elements are off, check in float32 too: in 16 bits a "
        "ReLU at its kink can do that.");
  } else if (step.agrees_in_16_bits) {
    lines.push_back(absl::StrCat(
        "The differences are small enough for 16 bits. If the scheme is meant "
        "to compute or send in those, set ParityOptions::precision.",
        step.on_gpu ? " For TF32, which convolutions use by default, set it to "
                      "at::kHalf."
                    : ""));
  }
  return absl::StrJoin(lines, "\n");
}

}  // namespace lockstep::internal
