// What the reference and the ranks of a parity check both need to take the same
// training step, and what the ranks report of that step.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_TRAINING_STEP_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_TRAINING_STEP_H_

#include <memory>
#include <utility>
#include <vector>

#include "ATen/core/Generator.h"
#include "lockstep/expect/internal/parity/divergence.h"
#include "lockstep/expect/parity.h"
#include "lockstep/parallel/internal/module_walk.h"

namespace lockstep::internal::inline expect {

// Saves the state of this rank's default generators: the CPU's and Device()'s.
class RandomState {
 public:
  RandomState();
  void Restore() const;
  // Whether the generators are still in the saved state.
  bool IsCurrent() const;

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> saved_;
};

// Makes the optimizer that `options` asks for, for the parameters in `slots`.
std::shared_ptr<torch::optim::Optimizer> OptimizerFor(
    const std::vector<Slot>& slots, const ParityOptions& options);

// Returns a deep copy, because the user's step or loss may change its batch.
Batch CopyOfBatch(Batch batch);

// The results of one training step on all ranks.
struct RanksStep {
  // The mean of `losses`.
  RankPart MeanLoss() const;

  std::vector<RankPart> losses;
  PartsByName gradients;
  PartsByName parameters;  // As they are after the optimizer's update.
  PartsByName buffers;     // As they are before that update.
  // Whether the user's step changed a parameter before the optimizer ran.
  bool changed_before_update = false;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_TRAINING_STEP_H_
