// Investigates a failed step of a parity check, so that the report can name its
// likely cause. Runs on the lowest rank, beside the reference.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_EVIDENCE_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_EVIDENCE_H_

#include <functional>
#include <vector>

#include "lockstep/expect/internal/parity/parity_report.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/expect/internal/parity/training_step.h"

namespace lockstep::internal::inline expect {

// The reference's side of a step in which the ranks diverged from it.
struct FailedStep {
  const torch::nn::Module& model;
  const std::vector<Slot>& parameters;
  std::vector<at::Tensor> gradients;  // One flat tensor for each parameter.
  const Batch& batch;
  at::ScalarType precision;
  Reduction loss_reduction;
  // Computes the loss again from the start of the step, on another batch.
  std::function<at::Tensor(const Batch&)> loss_on;
};

// Adds to `evidence` all that can be learned from the other arguments. If the
// loss differs, this calls `loss_on` with each rank's share of the batch.
void CollectEvidence(const FailedStep& step, const RanksStep& ranks,
                     const Divergences& divergences, Evidence& evidence);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_EVIDENCE_H_
