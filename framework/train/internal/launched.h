// Runs a task in launched workers, and brings back what the parent needs.

#ifndef LOCKSTEP_TRAIN_INTERNAL_LAUNCHED_H_
#define LOCKSTEP_TRAIN_INTERNAL_LAUNCHED_H_

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/train/internal/task.h"

namespace lockstep::internal::inline train {

struct WorkerOutput {
  Metrics returned;
  Progress progress;
  std::vector<std::string> callback_states;
  // Set after a fit. The file has a folder of its own in the launch's
  // directory.
  std::optional<std::filesystem::path> weights_file;
};

// The function that each worker runs. Only a node's first worker returns an
// output.
std::optional<WorkerOutput> WorkOnTask(const Worker& worker, const Task& task,
                                       const Progress& progress);

// In the parent: gives the task's model and callbacks the worker's state, and
// removes the weights file with its folder.
void TakeOutput(const WorkerOutput& output, const Task& task);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_LAUNCHED_H_
