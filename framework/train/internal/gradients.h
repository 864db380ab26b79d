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
  // Makes the ranks' weights equal. Keeps both references.
  Gradients(const Task& task, const std::vector<c10::Device>& devices,
            const TrainingRun& run);

  // Adds to the model's gradients those of the mean loss over all rows of the
  // batch, and returns that loss.
  at::Tensor Compute(const Sampler& sampler, int64_t batch);

  void SyncBuffers();

  // For a run that goes on without its group.
  void LeaveGroup() { ddp_.reset(); }

 private:
  struct Replica {
    Portable<TrainableModule> model;
    c10::Device device;
  };

  // Returns the loss times `share`. Adds to `terms` what has its gradient with
  // respect to the model's own parameters.
  at::Tensor RunReplica(const Replica& replica, absl::Span<const int64_t> rows,
                        double share, std::vector<at::Tensor>& terms) const;

  const Task& task_;
  const TrainingRun& run_;
  std::optional<DistributedDataParallel<TrainableModule>> ddp_;
  std::vector<Replica> replicas_;  // For the devices after the first.
};

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_GRADIENTS_H_
