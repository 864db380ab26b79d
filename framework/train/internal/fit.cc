#include "lockstep/train/internal/fit.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/train/internal/evaluation.h"
#include "lockstep/train/internal/gradients.h"
#include "lockstep/train/internal/progress_line.h"
#include "lockstep/train/internal/resume.h"

namespace lockstep::internal::inline train {
namespace {

// Runs one rank's epochs and steps until a limit is reached or a rank asks to
// stop. After each epoch it validates and saves a checkpoint.
class FitLoop {
 public:
  FitLoop(const Task& task, TrainingRun& run, Gradients& gradients,
          Progress& progress)
      : task_(task),
        limits_(task.options.limits),
        run_(run),
        gradients_(gradients),
        progress_(progress),
        line_(task.options.progress && run.rank == 0) {}

  void Run() {
    NoteDataOrder();
    PrepareToSave(task_, run_);
    const int64_t epochs =
        limits_.epochs.value_or(limits_.steps ? INT64_MAX : 1);
    while (progress_.epochs < epochs && MayStep()) RunEpoch();
    RunCallbacks(&Callback::OnFitEnd);
  }

 private:
  void NoteDataOrder() {
    const SamplerOptions& sampler = task_.options.sampler;
    const std::string order = absl::StrCat(
        task_.data[0].size(0), " rows in batches of ",
        std::min(sampler.batch_size, task_.data[0].size(0)) * DataRanks(run_),
        sampler.shuffle
            ? absl::StrCat(", shuffled with the seed ", sampler.seed)
            : "");
    if (progress_.batches > 0 && progress_.data_order != order) {
      throw std::invalid_argument(
          absl::StrCat("the fit stopped within an epoch of ",
                       progress_.data_order, ", and cannot go on with ", order,
                       ". A batch counts the rows of all ranks"));
    }
    progress_.data_order = order;
  }

  // A collective that returns, equally on every rank, whether to take another
  // step.
  bool MayStep() {
    if (progress_.steps >= limits_.steps.value_or(INT64_MAX)) return false;
    run_.stop =
        Sum(at::scalar_tensor(run_.stop ? 1 : 0), run_).item<double>() > 0;
    return !run_.stop;
  }

  void RunEpoch() {
    const Sampler sampler(task_.data[0].size(0), DataRanks(run_),
                          task_.options.sampler, progress_.epochs);
    const int64_t batches =
        std::min(sampler.batches(), limits_.train_batches.value_or(INT64_MAX));
    if (batches == 0) {
      throw std::invalid_argument("drop_last leaves no batch of " +
                                  progress_.data_order);
    }
    const int64_t epoch = progress_.epochs + 1;
    while (progress_.batches < batches) {
      Step(sampler);
      Show(epoch, batches);
      if (progress_.batches < batches && !MayStep()) break;
    }

    gradients_.SyncBuffers();
    if (!task_.validation.empty()) {
      MakeRoomForCallbacks();
      Evaluate(task_.options, task_.validation, run_);
    }
    Show(epoch, batches);
    if (progress_.batches >= batches) {
      run_.epochs = ++progress_.epochs;
      progress_.batches = 0;
      RunCallbacks(&Callback::OnEpochEnd);
    }
    progress_.metrics = run_.metrics;
    if (!task_.options.checkpoint_dir.empty()) SaveFit(task_, run_, progress_);
  }

  void Step(const Sampler& sampler) {
    run_.model->zero_grad();
    run_.metrics["train_loss"] = gradients_.Compute(sampler, progress_.batches);
    if (run_.rpc_plugin != nullptr && run_.rpc_plugin->IsMainProcess(run_)) {
      run_.rpc_plugin->StepWorkers(run_);
    }
    run_.optimizer->step();
    ++progress_.batches;
    run_.steps = ++progress_.steps;
    RunCallbacks(&Callback::OnBatchEnd);
  }

  // Clears the progress line, because callbacks may print.
  void MakeRoomForCallbacks() {
    if (!task_.options.callbacks.empty()) line_.Clear();
  }

  void RunCallbacks(Hook hook) {
    MakeRoomForCallbacks();
    CallHook(task_.options, hook, run_);
    progress_.metrics = run_.metrics;
  }

  void Show(int64_t epoch, int64_t batches) {
    std::string text =
        absl::StrCat("epoch ", epoch,
                     limits_.epochs ? absl::StrCat("/", *limits_.epochs) : "",
                     "  batch ", progress_.batches, "/", batches);
    for (const char* name : {"train_loss", "val_loss"}) {
      const auto found = run_.metrics.find(name);
      if (found == run_.metrics.end() || found->second.numel() != 1) continue;
      absl::StrAppendFormat(&text, "  %s %.4g", name,
                            found->second.item<double>());
    }
    line_.Show(std::move(text));
  }

  const Task& task_;
  const TrainerLimits& limits_;
  TrainingRun& run_;
  Gradients& gradients_;
  Progress& progress_;
  ProgressLine line_;
};

// Checks that the ranks agree on the RPC plugin's roles, and calls the hook for
// this rank's role. Returns whether this rank goes on to train.
bool TakeRole(RpcPlugin& plugin, TrainingRun& run, Gradients& gradients) {
  const bool is_main = plugin.IsMainProcess(run);
  const bool workers_return = plugin.WorkersReturn();
  const at::Tensor votes =
      Sum(at::tensor({is_main ? 1 : 0, is_main ? run.rank : 0,
                      workers_return ? 1 : 0}),
          run);
  TORCH_CHECK(votes[0].item<int>() == 1, "the RPC plugin takes ",
              votes[0].item<int>(),
              " ranks for the main process, and must take one");
  TORCH_CHECK(votes[2].item<int>() % run.world_size == 0,
              "the RPC plugin's WorkersReturn() differs between the ranks");
  TORCH_CHECK(
      !workers_return || votes[1].item<int>() == 0,
      "the RPC plugin's workers return, so its main process must be rank 0");
  if (workers_return) {
    gradients.LeaveGroup();
    run.group = nullptr;
  }
  is_main ? plugin.OnMainConnected(run) : plugin.OnWorkerExit(run);
  return is_main || !workers_return;
}

}  // namespace

void Fit(const Task& task, const std::vector<c10::Device>& devices,
         TrainingRun& run, History& history) {
  const c10::AutoGradMode with_gradients(true);
  // Layers that were put in eval mode within a training model stay so.
  if (!run.model->is_training()) run.model->train();
  if (!history.optimizer) history.optimizer = run.model->MakeOptimizer();
  TORCH_CHECK(history.optimizer, "MakeOptimizer() of ", run.model->name(),
              " returned null");
  run.optimizer = history.optimizer.get();

  Progress& progress = history.progress;
  if (!task.resume_from.empty()) {
    progress = ResumeFit(task, run);
    run.epochs = progress.epochs;
    run.steps = progress.steps;
    run.metrics = progress.metrics;
    run.best_checkpoint = progress.best_checkpoint;
  }
  RequireSameWork(task, run);
  Gradients gradients(task, devices, run);
  if (run.rpc_plugin == nullptr)
    return FitLoop(task, run, gradients, progress).Run();

  RpcPlugin& plugin = *run.rpc_plugin;
  absl::Cleanup abort = [&] { plugin.Disconnect(/*orderly=*/false); };
  plugin.Connect(run);
  if (TakeRole(plugin, run, gradients))
    FitLoop(task, run, gradients, progress).Run();
  std::move(abort).Cancel();
  plugin.Disconnect(/*orderly=*/true);
}

}  // namespace lockstep::internal::inline train
