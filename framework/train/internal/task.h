// One call of a trainer, as each rank gets it.

#ifndef LOCKSTEP_TRAIN_INTERNAL_TASK_H_
#define LOCKSTEP_TRAIN_INTERNAL_TASK_H_

#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "lockstep/parallel/internal/replicas.h"
#include "lockstep/train/internal/checkpoint.h"
#include "lockstep/train/trainer.h"

namespace lockstep::internal::inline train {

// The arguments of Fit(), Validate() or Test(). A launch serializes this struct
// for its workers, so every field must be of a type that travels.
struct Task {
  TrainerStage stage;
  TrainerOptions options;
  Portable<TrainableModule> model;
  Dataset data;
  Dataset validation;
  std::filesystem::path resume_from;
};

// The place of this process among the ranks, and its devices.
struct RankContext {
  int rank = 0;
  int world_size = 1;
  // The first device holds the model.
  std::vector<c10::Device> devices;
  // Returns the group, and connects it if necessary. Returns null for a process
  // that works alone.
  std::function<GroupPtr()> connect;
};

// What a trainer keeps from one call to the next.
struct History {
  Progress progress;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

using Hook = void (Callback::*)(TrainingRun&);

// Calls `hook` on each callback. No callback can take back a request to stop.
void CallHook(const TrainerOptions& options, Hook hook, TrainingRun& run);

// Does this rank's part of `task`, and returns the metrics for the trainer's
// caller.
Metrics RunTask(const Task& task, const RankContext& context, History& history);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_TASK_H_
