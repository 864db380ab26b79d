// The trainer's checkpoint file. docs/reference/formats.md describes it.

#ifndef LOCKSTEP_TRAIN_INTERNAL_CHECKPOINT_H_
#define LOCKSTEP_TRAIN_INTERNAL_CHECKPOINT_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/train/trainable_module.h"

namespace lockstep::internal::inline train {

struct Progress {
  int64_t epochs = 0;
  int64_t steps = 0;
  int64_t batches = 0;  // How many batches of the current epoch are done.
  // Describes what those batches depend on. A fit can resume within an epoch
  // only if this text is the same.
  std::string data_order;
  Metrics metrics;
  std::filesystem::path best_checkpoint;
  std::optional<double> best_value;
};

// In a file that has only weights, all other fields are empty.
struct Checkpoint {
  Weights weights;
  std::string optimizer;
  std::string optimizer_class;
  std::string optimizer_groups;
  Progress progress;
  // The state of each rank's CPU generator.
  std::vector<at::Tensor> generators;
  std::map<std::string, std::string> callbacks;
};

// These throw std::runtime_error.
void WriteCheckpoint(const std::filesystem::path& path,
                     const Checkpoint& checkpoint);
Checkpoint ReadCheckpoint(const std::filesystem::path& path);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_CHECKPOINT_H_
