#include "lockstep/train/internal/task.h"

#include "lockstep/train/internal/evaluation.h"
#include "lockstep/train/internal/fit.h"

namespace lockstep::internal::inline train {

void CallHook(const TrainerOptions& options, Hook hook, TrainingRun& run) {
  for (const Portable<Callback>& callback : options.callbacks) {
    const bool stop = run.stop;
    (*callback.*hook)(run);
    run.stop |= stop;
  }
}

Metrics RunTask(const Task& task, const RankContext& context,
                History& history) {
  TrainingRun run{.stage = task.stage,
                  .model = task.model.get(),
                  .rank = context.rank,
                  .world_size = context.world_size,
                  .device = context.devices[0],
                  .epochs = history.progress.epochs,
                  .steps = history.progress.steps,
                  .metrics = history.progress.metrics,
                  .best_checkpoint = history.progress.best_checkpoint};
  if (task.stage == TrainerStage::kFit) {
    run.rpc_plugin = task.options.rpc_plugin.get();
    CallHook(task.options, &Callback::OnFitStart, run);
  }
  run.group = context.connect();
  run.model->to(run.device);
  if (task.stage == TrainerStage::kFit) {
    Fit(task, context.devices, run, history);
    return run.metrics;
  }

  if (run.group) {
    RequireSameStructure(*run.model, "", run.group);
    TakeFromFirstRank(run.model->parameters(), run.group);
    TakeFromFirstRank(run.model->buffers(), run.group);
  }
  RequireSameWork(task, run);
  Metrics metrics = Evaluate(task.options, task.data, run);
  history.progress.metrics = run.metrics;
  return metrics;
}

}  // namespace lockstep::internal::inline train
