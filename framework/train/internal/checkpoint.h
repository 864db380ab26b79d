// What a fit stores. docs/training.md has the format.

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
  int64_t batches = 0;  // Of the epoch that has begun.
  // What those batches depend on, in words.
  std::string data_order;
  Metrics metrics;
  std::filesystem::path best_checkpoint;
  std::optional<double> best_value;
};

// A file with weights alone has the rest empty.
struct Checkpoint {
  Weights weights;
  std::string optimizer;
  std::string optimizer_class;
  std::string optimizer_groups;
  Progress progress;
  std::vector<at::Tensor> generators;  // Each rank's, of the CPU.
  std::map<std::string, std::string> callbacks;
};

// These throw std::runtime_error.
void WriteCheckpoint(const std::filesystem::path& path,
                     const Checkpoint& checkpoint);
Checkpoint ReadCheckpoint(const std::filesystem::path& path);

std::string SaveOptimizer(const torch::optim::Optimizer& optimizer);
void LoadOptimizer(const std::string& saved, c10::Device device,
                   torch::optim::Optimizer& optimizer);

}  // namespace lockstep::internal::inline train

#endif  // LOCKSTEP_TRAIN_INTERNAL_CHECKPOINT_H_
