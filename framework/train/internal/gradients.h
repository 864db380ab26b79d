// Computes one step's gradients, on all ranks and on each one's devices.

#ifndef LOCKSTEP_TRAIN_INTERNAL_GRADIENTS_H_
#define LOCKSTEP_TRAIN_INTERNAL_GRADIENTS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "lockstep/train/internal/task.h"

namespace lockstep::internal::inline train {

class Gradients {
 public:
  // Gives every rank the weights of rank 0. `task` and `run` must outlive this.
  Gradients(const Task& task, const std::vector<c10::Device>& devices,
            const TrainingRun& run);

  // Adds to the model's gradients those of the mean loss over all rows of the
  // batch, and returns that loss.
  at::Tensor Compute(const Sampler& sampler, int64_t batch);

  void SyncBuffers();

  // Stops averaging gradients, for a run that goes on without its group.
  void LeaveGroup() { ddp_.reset(); }

 private:
  struct Replica {
    Portable<TrainableModule> model;
    c10::Device device;
  };

  // Runs forward and backward on a replica, and returns its loss times `share`.
  // Appends to `terms` scalars whose gradients with respect to the model's own
  // parameters are the replica's gradients.
  at::Tensor RunReplica(const Replica& replica, absl::Span<const int64_t> rows,
                        double share, std::vector<at::Tensor>& terms) const;

  const Task& task_;
  const TrainingRun& run_;
  std::optional<DistributedDataParallel<TrainableModule>> ddp_;
  std::vector<Replica> replicas_;  // One for each device after the first.
};

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_GRADIENTS_H_
