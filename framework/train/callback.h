// Code of yours that runs at fixed points of a trainer's work.

#ifndef LOCKSTEP_TRAIN_CALLBACK_H_
#define LOCKSTEP_TRAIN_CALLBACK_H_

#include <cstdint>
#include <filesystem>
#include <string>

#include "c10/core/Device.h"
#include "lockstep/train/trainable_module.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"

namespace lockstep {

class RpcPlugin;

enum class TrainerStage { kFit, kValidate, kTest };

// One rank's view of a call of Fit(), Validate() or Test().
struct TrainingRun {
  TrainerStage stage = TrainerStage::kFit;
  TrainableModule* model = nullptr;
  RpcPlugin* rpc_plugin = nullptr;
  int rank = 0;
  int world_size = 1;
  c10::Device device = c10::kCPU;

  // Both are null in OnFitStart(). The group is also null on a rank that works
  // alone, and the optimizer is null outside a fit.
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  torch::optim::Optimizer* optimizer = nullptr;

  // How many epochs and steps are complete.
  int64_t epochs = 0;
  int64_t steps = 0;

  // The latest value of each metric, equal on all ranks. "train_loss" is the
  // loss of one step.
  Metrics metrics;
  std::filesystem::path best_checkpoint;

  // Set it on any rank, and the fit ends on all before the next step. It
  // cannot be taken back.
  bool stop = false;
};

// Every rank calls each hook in its own process, which is a worker if the
// strategy launches. Callbacks are called in the order in which they were
// given. An exception from a hook ends the run.
class Callback {
 public:
  virtual ~Callback() = default;

  // Called when the rank has the model, before any device or group is touched.
  virtual void OnFitStart(TrainingRun& /*run*/) {}
  // Called after the optimizer's step.
  virtual void OnBatchEnd(TrainingRun& /*run*/) {}
  // Called after a validation or a test, also within a fit.
  virtual void OnEvaluationEnd(TrainingRun& /*run*/) {}
  // Called after the epoch's validation, and before its checkpoint.
  virtual void OnEpochEnd(TrainingRun& /*run*/) {}
  virtual void OnFitEnd(TrainingRun& /*run*/) {}

  // The state is sent to launched workers, and comes back from the first of
  // them. A checkpoint keeps rank 0's state, under the name of the callback's
  // class.
  virtual std::string SaveState() const { return ""; }
  virtual void LoadState(const std::string& /*state*/) {}
};

}  // namespace lockstep

#endif  // LOCKSTEP_TRAIN_CALLBACK_H_
