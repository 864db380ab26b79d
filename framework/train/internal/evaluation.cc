#include "lockstep/train/internal/evaluation.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace lockstep::internal::inline train {
namespace {

using Shapes = std::map<std::string, std::vector<int64_t>>;

struct Total {
  at::Tensor sum;
  int64_t rows = 0;
};
using Totals = std::map<std::string, Total>;

void NoteShape(const std::string& name, at::IntArrayRef shape, Shapes& shapes) {
  const std::vector<int64_t>& known =
      shapes.try_emplace(name, shape.vec()).first->second;
  TORCH_CHECK(shape == known, "the metric \"", name, "\" has the shape ", shape,
              " for one batch and ", at::IntArrayRef(known),
              " for another. It must be a mean over the rows");
}

Totals OwnTotals(const TrainerOptions& options, const Dataset& data,
                 const TrainingRun& run, Shapes& shapes) {
  std::vector<std::pair<torch::nn::Module*, bool>> modes;
  run.model->apply(
      torch::nn::Module::ModuleApplyFunction([&](torch::nn::Module& each) {
        modes.emplace_back(&each, each.is_training());
      }));
  // Parents come first, and their train() also sets their children.
  const absl::Cleanup restore = [&] {
    for (const auto& [module, training] : modes) module->train(training);
  };
  run.model->eval();
  const c10::NoGradGuard no_grad;

  const Sampler sampler(
      data[0].size(0), DataRanks(run),
      {.batch_size = options.sampler.batch_size, .shuffle = false});
  const int64_t batches = std::min(
      sampler.batches(), options.limits.eval_batches.value_or(INT64_MAX));
  Totals totals;
  for (int64_t i = 0; i < batches; ++i) {
    const std::vector<int64_t> rows = sampler.Rows(i, DataRank(run));
    // A step may communicate, so a rank without rows takes it too. It uses the
    // whole batch, and drops the result.
    const Batch batch =
        BatchOf(data, rows.empty() ? sampler.Rows(i) : rows, run.device);
    const Metrics means = run.stage == TrainerStage::kTest
                              ? run.model->TestStep(batch)
                              : run.model->ValidationStep(batch);
    if (rows.empty()) continue;
    for (const auto& [name, mean] : means) {
      TORCH_CHECK(mean.defined(), "the metric \"", name,
                  "\" is an undefined tensor");
      NoteShape(name, mean.sizes(), shapes);
      Total& total = totals[name];
      const at::Tensor sum = mean.detach().to(at::kDouble) * std::ssize(rows);
      total = {total.rows == 0 ? sum : total.sum + sum,
               total.rows + std::ssize(rows)};
    }
  }
  return totals;
}

}  // namespace

Batch BatchOf(const Dataset& data, absl::Span<const int64_t> rows,
              c10::Device device) {
  const at::Tensor index =
      at::tensor(at::IntArrayRef(rows.data(), rows.size()), at::kLong);
  Batch batch;
  for (const at::Tensor& column : data) {
    batch.push_back(
        column.detach().index_select(0, index.to(column.device())).to(device));
  }
  return batch;
}

at::Tensor Sum(const at::Tensor& own, const TrainingRun& run) {
  std::vector<at::Tensor> sum = {
      own.detach().to(run.device, at::kDouble, /*non_blocking=*/false,
                      /*copy=*/true, at::MemoryFormat::Contiguous)};
  if (run.group) run.group->allreduce(sum)->wait();
  return sum[0].cpu();
}

void RequireSameWork(const Task& task, const TrainingRun& run) {
  if (!run.group) return;
  const SamplerOptions& sampler = task.options.sampler;
  const TrainerLimits& limits = task.options.limits;
  // Workers that return from a fit count no steps.
  const bool all_step =
      task.stage == TrainerStage::kFit &&
      (run.rpc_plugin == nullptr || !run.rpc_plugin->WorkersReturn());
  using Work = std::map<std::string, int64_t>;
  const Work own = {
      {"the number of rows", task.data[0].size(0)},
      {"the number of validation rows",
       task.validation.empty() ? 0 : task.validation[0].size(0)},
      {"sampler.batch_size", sampler.batch_size},
      {"sampler.shuffle", sampler.shuffle},
      {"sampler.seed", static_cast<int64_t>(sampler.seed)},
      {"sampler.drop_last", sampler.drop_last},
      {"limits.epochs", limits.epochs.value_or(-1)},
      {"limits.steps", limits.steps.value_or(-1)},
      {"limits.train_batches", limits.train_batches.value_or(-1)},
      {"whether there is a checkpoint_dir",
       !task.options.checkpoint_dir.empty()},
      {"whether there is an rpc_plugin", run.rpc_plugin != nullptr},
      {"the number of steps so far", all_step ? run.steps : 0}};
  const std::vector<std::string> all =
      GatherText(Encode(own).bytes, run.device, run.group);
  const auto first = Decode<Work>({.bytes = all[0]});
  for (size_t rank = 1; rank < all.size(); ++rank) {
    for (const auto& [what, value] : Decode<Work>({.bytes = all[rank]})) {
      TORCH_CHECK(value == first.at(what), "the ranks differ in ", what, ": ",
                  first.at(what), " on rank 0 and ", value, " on rank ", rank,
                  ". Give all the same options and the whole data");
    }
  }
}

Metrics Evaluate(const TrainerOptions& options, const Dataset& data,
                 TrainingRun& run) {
  Shapes shapes;
  Totals totals = OwnTotals(options, data, run, shapes);
  // A rank without rows has seen no metric, so it learns their names and shapes
  // from its peers.
  if (run.group) {
    for (const std::string& text :
         GatherText(Encode(shapes).bytes, run.device, run.group)) {
      for (const auto& [name, shape] : Decode<Shapes>({.bytes = text}))
        NoteShape(name, shape, shapes);
    }
  }
  Metrics metrics;
  for (const auto& [name, shape] : shapes) {
    const Total& total = totals[name];
    const at::Tensor rows =
        Sum(at::scalar_tensor(total.rows, at::kDouble), run);
    run.metrics[name] = metrics[name] =
        Sum(total.rows > 0 ? total.sum : at::zeros(shape, at::kDouble), run)
            .div_(rows);
  }
  CallHook(options, &Callback::OnEvaluationEnd, run);
  return metrics;
}

}  // namespace lockstep::internal::inline train
