// Lets one main process of a fit direct the others.
//
// Once the group is connected and the weights are equal, every rank calls
// Connect() and IsMainProcess(). Then:
//
//   the main process     OnMainConnected(), and trains
//   each worker          OnWorkerExit(), and then returns or trains too
//
// In each step, a rank that trains asks IsMainProcess() again, and the main
// process calls StepWorkers() between backward and its optimizer's step. For
// each checkpoint it calls SaveModel() and Barrier(). All end in Disconnect().

#ifndef LOCKSTEP_TRAIN_RPC_PLUGIN_H_
#define LOCKSTEP_TRAIN_RPC_PLUGIN_H_

#include <filesystem>

#include "absl/functional/function_ref.h"
#include "lockstep/train/callback.h"

namespace lockstep {

class RpcPlugin {
 public:
  virtual ~RpcPlugin() = default;

  // `run` stays valid until Disconnect().
  virtual void Connect(TrainingRun& /*run*/) {}

  // If `orderly` is false, the fit has failed, and this must neither block nor
  // throw.
  virtual void Disconnect(bool /*orderly*/) {}

  // True on exactly one rank, which must be rank 0 if workers return.
  virtual bool IsMainProcess(const TrainingRun& run) { return run.rank == 0; }

  virtual void OnMainConnected(TrainingRun& /*run*/) {}

  // Called on each rank but the main process, when the trainer releases it.
  virtual void OnWorkerExit(TrainingRun& /*run*/) {}

  // Whether workers return from Fit() after OnWorkerExit(). The main process
  // then trains alone, on all rows, without a group, and only it has metrics.
  // The answer must be the same on all ranks.
  virtual bool WorkersReturn() { return false; }

  virtual void StepWorkers(TrainingRun& /*run*/) {}

  // `save` writes the checkpoint to `path` if this is rank 0. It does not
  // communicate.
  virtual void SaveModel(TrainingRun& /*run*/,
                         const std::filesystem::path& /*path*/,
                         absl::FunctionRef<void()> save) {
    save();
  }

  // Blocks for at most the trainer's `group_timeout`.
  virtual void Barrier(TrainingRun& run) {
    if (run.group) run.group->getDefaultBackend()->barrier()->wait();
  }
};

}  // namespace lockstep

#endif  // LOCKSTEP_TRAIN_RPC_PLUGIN_H_
