#include "lockstep/train/tensor_pipe_plugin.h"

#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/parallel/internal/optimizer_options.h"
#include "lockstep/train/internal/checkpoint.h"

namespace lockstep {
namespace {

// The text has a character for each parameter: whether it has a gradient. The
// tensors are those gradients, then the buffers, then the options of each of
// the optimizer's parameter groups.
RpcMessage StepRequest(const TrainingRun& run) {
  const TrainableModule& model = *run.model;
  RpcMessage request;
  for (const at::Tensor& parameter : model.parameters()) {
    request.text += parameter.grad().defined() ? '1' : '0';
    if (parameter.grad().defined()) request.tensors.push_back(parameter.grad());
  }
  for (const at::Tensor& buffer : model.buffers())
    request.tensors.push_back(buffer);
  for (const auto& group : run.optimizer->param_groups()) {
    std::vector<double> values;
    for (const auto& [name, value] : internal::ValuesOf(group.options()))
      values.push_back(value);
    request.tensors.push_back(at::tensor(values, at::kDouble));
  }
  return request;
}

void Step(const RpcMessage& request, TrainingRun& run) {
  const std::vector<at::Tensor> parameters = run.model->parameters();
  size_t next = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].mutable_grad() =
        request.text.at(i) == '1' ? request.tensors.at(next++).to(run.device)
                                  : at::Tensor();
  }
  for (const at::Tensor& buffer : run.model->buffers())
    buffer.detach().copy_(request.tensors.at(next++));

  auto& groups = run.optimizer->param_groups();
  TORCH_CHECK(request.tensors.size() - next == groups.size(),
              "the main process's optimizer has ",
              request.tensors.size() - next,
              " parameter groups, and this worker's has ", groups.size(),
              ". Make all groups in MakeOptimizer()");
  for (auto& group : groups) {
    const at::Tensor& sent = request.tensors[next++];
    internal::OptionValues values = internal::ValuesOf(group.options());
    int64_t i = 0;
    for (auto& [name, value] : values) value = sent[i++].item<double>();
    internal::SetValues(values, group.options());
  }
  run.optimizer->step();
}

}  // namespace

std::map<std::string, Rpc::Handler> TensorPipePlugin::MakeHandlers(
    TrainingRun& run) {
  const auto step = [&run](const RpcMessage& request) {
    Step(request, run);
    return RpcMessage();
  };
  const auto save = [&run](const RpcMessage& request) {
    internal::WriteCheckpoint(
        std::filesystem::path(request.text)
            .replace_extension(absl::StrCat("rank", run.rank, ".ckpt")),
        {.weights = run.model->GetWeights()});
    return RpcMessage();
  };
  return {{"step", step}, {"save", save}};
}

void TensorPipePlugin::Connect(TrainingRun& run) {
  if (run.world_size == 1) return;
  rpc_.emplace(run.group->getStore(), run.rank, run.world_size,
               MakeHandlers(run), timeout_);
  group_ = run.group;
}

void TensorPipePlugin::Disconnect(bool orderly) {
  const absl::Cleanup drop = [&] {
    rpc_.reset();
    group_.reset();
  };
  if (!orderly || !rpc_) return;
  rpc_->Shutdown();
  // Rank 0 may serve the store, which the others use until they have shut down.
  group_->getDefaultBackend()->barrier()->wait();
}

void TensorPipePlugin::OnWorkerExit(TrainingRun& /*run*/) {
  if (WorkersReturn()) rpc_->Shutdown();
}

void TensorPipePlugin::StepWorkers(TrainingRun& run) {
  if (WorkersReturn()) CallWorkers(run, "step", StepRequest(run));
}

void TensorPipePlugin::SaveModel(TrainingRun& run,
                                 const std::filesystem::path& path,
                                 absl::FunctionRef<void()> save) {
  save();
  if (WorkersReturn()) CallWorkers(run, "save", {.text = path});
}

void TensorPipePlugin::CallWorkers(const TrainingRun& run,
                                   const std::string& name,
                                   const RpcMessage& request) {
  std::vector<std::future<RpcMessage>> replies;
  for (int rank = 0; rank < run.world_size; ++rank) {
    if (rank != run.rank) replies.push_back(rpc_->Call(rank, name, request));
  }
  for (std::future<RpcMessage>& reply : replies) reply.get();
}

}  // namespace lockstep
