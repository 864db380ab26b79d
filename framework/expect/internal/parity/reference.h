// The single-process training that a parity check compares the ranks with.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_REFERENCE_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_REFERENCE_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/check/internal/common/finding.h"
#include "lockstep/expect/internal/parity/compared_buffers.h"
#include "lockstep/expect/internal/parity/divergence.h"
#include "lockstep/expect/internal/parity/parity_report.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/expect/internal/parity/training_step.h"
#include "lockstep/expect/parity.h"
#include "lockstep/parallel/internal/module_walk.h"

namespace lockstep::internal::inline expect {

// Trains a plain copy of the model on the whole batch. Only the lowest rank of
// the check has one, and it does not communicate.
//
// Step() computes the loss, gradients and buffers, and compares the ranks' with
// them under the tolerances of rounding.h. If they differ, it measures what
// rounding alone can do, by running again on perturbed weights and batches, and
// compares once more under the widened tolerances. If they agree, it runs its
// optimizer on the ranks' gradients and compares the updates. It then adopts
// the ranks' parameters and buffers, so that rounding errors do not accumulate
// over steps.
class Reference {
 public:
  Reference(BoundModel model, const ParityOptions& options, int world);

  // Copies the values of `given`, the model that the scheme's set-up will get.
  std::optional<Finding> TakeValuesOf(const torch::nn::Module& given);

  // Compares the parameters with which the ranks begin, and checks that the
  // ranks together hold every element of each parameter and gradient.
  std::optional<Finding> Begin(const RanksStep& ranks, bool own_update);

  // Takes the step that the ranks took, from the same `random` state, and
  // compares the results.
  std::optional<Finding> Step(int step, Batch batch, const RandomState& random,
                              RanksStep ranks);

 private:
  // The loss, each parameter's gradient, and then each buffer that is compared.
  // Each is a flat float64 tensor.
  using Results = std::vector<at::Tensor>;
  // Computes the results again from the start of the step, on the given batch.
  using Rerun = std::function<Results(const Batch&)>;

  Results Compute(const Batch& batch, const RandomState& random);
  size_t FirstBuffer() const { return 1 + parameters_.size(); }
  double LargestGradient(const Results& results) const;
  // For each result, the absolute error that rounding can leave where large
  // terms cancel.
  std::vector<double> Floors(const Results& results,
                             at::ScalarType precision) const;
  // Fails if a result is not finite, or if all gradients of step 1 are zero.
  std::optional<Finding> FindUnusableResult(int step,
                                            const Results& results) const;
  Reduction ReductionOf(size_t result, at::ScalarType precision) const;
  std::vector<Expectation> Expect(const Results& results,
                                  at::ScalarType precision,
                                  bool with_floor) const;
  // Whether a second run gives the same results.
  bool Repeats(const Results& results, const Rerun& rerun) const;
  // Compares under tolerances that are widened by the measured Noise.
  Divergences CompareWithNoise(const Results& results, const Rerun& rerun);
  Divergences CompareResults(std::vector<Expectation> expectations) const;
  // Adds to `evidence` all that can be learned about a step that has diverged.
  // If the loss differs, this calls `rerun` with each rank's share of the
  // batch.
  void CollectEvidence(const Results& results, const Rerun& rerun,
                       const Divergences& divergences,
                       Evidence& evidence) const;
  // Whether the ranks' mean loss is what the reference gets when it takes each
  // rank's share of the batch separately.
  bool IsMeanOverShares(const Rerun& rerun) const;
  // Runs the optimizer and compares the updates. `reached` says for each
  // parameter whether backward gave it a gradient.
  std::optional<Finding> Update(const std::string& when,
                                const std::vector<bool>& reached);
  void CompareAndAdopt(const Slot& slot, const at::Tensor& before,
                       const at::Tensor& after, const PartsByName& parameters,
                       Divergences& divergences);

  const BoundModel model_;
  Batch batch_;      // The batch of the current step.
  RanksStep ranks_;  // What the ranks have reported of the current step.
  const ParityOptions& options_;
  const int world_;
  std::vector<Slot> parameters_;
  std::vector<Slot> buffers_;
  ComparedBuffers compared_;
  // What the optimizer updates: the parameters, or float32 copies of them.
  std::vector<Slot> stepped_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  at::ScalarType precision_ = at::kDouble;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_REFERENCE_H_
