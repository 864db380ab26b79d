// The one process of a parity check.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_REFERENCE_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_REFERENCE_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/expect/internal/parity/compared_buffers.h"
#include "lockstep/expect/internal/parity/divergence.h"
#include "lockstep/expect/internal/parity/parity_report.h"
#include "lockstep/expect/internal/parity/rounding.h"
#include "lockstep/expect/internal/parity/training_step.h"
#include "lockstep/expect/parity.h"
#include "lockstep/harness/internal/common/finding.h"
#include "lockstep/parallel/internal/module_walk.h"

namespace lockstep::internal::inline expect {

class Reference {
 public:
  Reference(BoundModel model, const ParityOptions& options, int world);

  // Takes the values of `given`, the model that the scheme is given.
  std::optional<Finding> TakeValuesOf(const torch::nn::Module& given);

  // Compares the parameters with which the ranks begin, and sees that they hold
  // all of them and of their gradients.
  std::optional<Finding> Begin(const RanksStep& ranks, bool own_update);

  // Takes the same step, from the same `random` state, and compares.
  std::optional<Finding> Step(int step, Batch batch, const RandomState& random,
                              RanksStep ranks);

 private:
  // The loss, each parameter's gradient, and then each buffer that is compared.
  // Each is one row of float64.
  using Results = std::vector<at::Tensor>;
  // Computes them again from the step's start, on a batch.
  using Rerun = std::function<Results(const Batch&)>;

  Results Compute(const Batch& batch, const RandomState& random);
  size_t FirstBuffer() const { return 1 + parameters_.size(); }
  double LargestGradient(const Results& results) const;
  // For each result, what rounding can leave of terms that cancel.
  std::vector<double> Floors(const Results& results, const RanksStep& ranks,
                             at::ScalarType precision) const;
  std::optional<Finding> FindUnusableResult(int step,
                                            const Results& results) const;
  Reduction ReductionOf(size_t result, const RanksStep& ranks,
                        at::ScalarType precision) const;
  std::vector<Expectation> Expect(const Results& results,
                                  const RanksStep& ranks,
                                  at::ScalarType precision,
                                  bool with_floor) const;
  bool Repeats(const Results& results, const Rerun& rerun,
               const RanksStep& ranks) const;
  Divergences CompareWithNoise(const Results& results, const Rerun& rerun,
                               const RanksStep& ranks);
  Divergences CompareResults(std::vector<Expectation> expectations,
                             const RanksStep& ranks) const;
  std::optional<Finding> Update(const std::string& when,
                                const std::vector<bool>& reached,
                                const RanksStep& ranks);
  void CompareAndAdopt(const Slot& slot, const at::Tensor& before,
                       const at::Tensor& after, const PartsByName& parameters,
                       Divergences& divergences);

  const BoundModel model_;
  Batch batch_;  // Of this step.
  const ParityOptions& options_;
  const int world_;
  std::vector<Slot> parameters_;
  std::vector<Slot> buffers_;
  ComparedBuffers compared_;
  std::vector<Slot> stepped_;  // The parameters, or float32 copies of them.
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  at::ScalarType precision_ = at::kDouble;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_REFERENCE_H_
