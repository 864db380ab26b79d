#include "lockstep/train/internal/launched.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::internal::inline train {

std::optional<WorkerOutput> WorkOnTask(const Worker& worker, const Task& task,
                                       const Progress& progress) {
  History history{.progress = progress};
  Metrics returned = RunTask(task,
                             {.rank = worker.rank(),
                              .world_size = worker.world_size(),
                              .devices = {worker.device()},
                              .connect = [&] { return worker.group(); }},
                             history);
  Weights weights = task.model->GetWeights();
  if (worker.local_rank() != 0) return std::nullopt;

  WorkerOutput output{.returned = std::move(returned),
                      .progress = std::move(history.progress)};
  for (const Portable<Callback>& callback : task.options.callbacks) {
    output.callback_states.push_back(callback->SaveState());
  }
  if (task.stage == TrainerStage::kFit) {
    output.weights_file = worker.dir() / "weights" / "model.temp.ckpt";
    WriteCheckpoint(*output.weights_file, {.weights = std::move(weights)});
  }
  return output;
}

void TakeOutput(const WorkerOutput& output, const Task& task) {
  if (output.weights_file) {
    const absl::Cleanup remove = [&] {
      RemoveTree(output.weights_file->parent_path());
    };
    // Hooks may have added or removed members in the worker.
    task.model->LoadWeights(ReadWeights(*output.weights_file),
                            Strictness::kLenient);
  }
  for (size_t i = 0; i < output.callback_states.size(); ++i) {
    task.options.callbacks[i]->LoadState(output.callback_states[i]);
  }
}

}  // namespace lockstep::internal::inline train
