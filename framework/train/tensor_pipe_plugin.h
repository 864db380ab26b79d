// The stock RPC plugin: rank 0 trains, and keeps its workers in step by RPC.
//
//   options.rpc_plugin = lockstep::MakePortable<lockstep::TensorPipePlugin>();
//
// Workers serve until the fit ends. In each step they get rank 0's gradients,
// buffers and optimizer options, and step their own optimizers. Beside each
// last.ckpt, worker N saves its weights as last.rankN.ckpt. If a subclass lets
// workers train instead of returning, they are sent nothing.

#ifndef LOCKSTEP_TRAIN_TENSOR_PIPE_PLUGIN_H_
#define LOCKSTEP_TRAIN_TENSOR_PIPE_PLUGIN_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "lockstep/train/rpc.h"
#include "lockstep/train/rpc_plugin.h"

namespace lockstep {

class TensorPipePlugin : public RpcPlugin {
 public:
  // `timeout` limits each remote call.
  explicit TensorPipePlugin(absl::Duration timeout = absl::Minutes(5))
      : timeout_(timeout) {}

  void Connect(TrainingRun& run) override;
  void Disconnect(bool orderly) override;
  void OnWorkerExit(TrainingRun& run) override;
  bool WorkersReturn() override { return true; }
  void StepWorkers(TrainingRun& run) override;
  void SaveModel(TrainingRun& run, const std::filesystem::path& path,
                 absl::FunctionRef<void()> save) override;

 protected:
  // Returns the handlers "step" and "save". A subclass may add its own.
  virtual std::map<std::string, Rpc::Handler> MakeHandlers(TrainingRun& run);

  // Makes the call on all other ranks, and waits at most `timeout` for them.
  void CallWorkers(const TrainingRun& run, const std::string& name,
                   const RpcMessage& request);

 private:
  const absl::Duration timeout_;
  std::optional<Rpc> rpc_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_TRAIN_TENSOR_PIPE_PLUGIN_H_
