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

// Travels.
struct Task {
  TrainerStage stage;
  TrainerOptions options;
  Portable<TrainableModule> model;
  Dataset data;
  Dataset validation;
  std::filesystem::path resume_from;
};

struct RankContext {
  int rank = 0;
  int world_size = 1;
  // The first holds the model.
  std::vector<c10::Device> devices;
  // Returns null for a process by itself.
  std::function<GroupPtr()> connect;
};

// What outlasts a call.
struct History {
  Progress progress;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

using Hook = void (Callback::*)(TrainingRun&);

// On each callback. None can take back a request to stop.
void CallHook(const TrainerOptions& options, Hook hook, TrainingRun& run);

// Does this rank's part. Returns what the trainer's call does.
Metrics RunTask(const Task& task, const RankContext& context, History& history);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_TASK_H_
