#include "lockstep/train/internal/resume.h"

#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <typeinfo>

#include "ATen/CPUGeneratorImpl.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/parallel/gather.h"
#include "torch/serialize.h"

namespace lockstep::internal::inline train {
namespace {

template <typename T>
std::string ClassOf(const T& object) {
  return c10::demangle(typeid(object).name());
}

// Lists the optimizer's parameter groups, such as "[a.weight, a.bias]
// [b.weight]". A resumed fit must have the same, because LibTorch matches an
// optimizer's state with its parameters by position alone.
std::string GroupsOf(const TrainingRun& run) {
  std::map<const c10::TensorImpl*, std::string> names;
  for (const auto& item : run.model->named_parameters())
    names.emplace(item->unsafeGetTensorImpl(), item.key());
  std::vector<std::string> groups;
  for (const auto& group : run.optimizer->param_groups()) {
    const auto name = [&](std::string* out, const at::Tensor& parameter) {
      const auto found = names.find(parameter.unsafeGetTensorImpl());
      out->append(found == names.end() ? "?" : found->second);
    };
    groups.push_back("[" + absl::StrJoin(group.params(), ", ", name) + "]");
  }
  return absl::StrJoin(groups, " ");
}

// Names each callback by its class, and by its number among those of that
// class.
std::map<std::string, Callback*> NamedCallbacks(const TrainerOptions& options) {
  std::map<std::string, int> counts;
  std::map<std::string, Callback*> named;
  for (const Portable<Callback>& portable : options.callbacks) {
    Callback& callback = *portable;
    const std::string type = ClassOf(callback);
    named[absl::StrCat(type, " ", ++counts[type])] = &callback;
  }
  return named;
}

std::vector<at::Tensor> GatherGenerators(const TrainingRun& run) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  std::unique_lock lock(generator.mutex());
  const at::Tensor own = generator.get_state();
  lock.unlock();
  if (!run.group) return {own};
  std::vector<at::Tensor> all =
      GatherTensor(own.to(run.device), Backprop::kNone, run.group);
  for (at::Tensor& state : all) state = state.cpu();
  return all;
}

std::optional<double> Monitored(const std::string& monitor,
                                const Metrics& metrics) {
  const auto found = metrics.find(monitor.empty() ? "val_loss" : monitor);
  if (found == metrics.end() || found->second.numel() != 1) return std::nullopt;
  return found->second.item<double>();
}

[[noreturn]] void RefuseMonitor(const std::string& monitor,
                                const Metrics& metrics) {
  std::string names;
  for (const auto& [name, value] : metrics) {
    if (value.numel() == 1)
      absl::StrAppend(&names, names.empty() ? "" : ", ", name);
  }
  throw std::invalid_argument(
      absl::StrCat("the fit is to monitor \"", monitor,
                   "\", but the metrics that are one number are: ", names));
}

}  // namespace

void PrepareToSave(const Task& task, const TrainingRun& run) {
  const std::filesystem::path& dir = task.options.checkpoint_dir;
  if (dir.empty() || run.rank != 0) return;
  std::error_code error;
  std::filesystem::create_directories(dir, error);
  if (!error && access(dir.c_str(), W_OK | X_OK) != 0)
    error.assign(errno, std::generic_category());
  if (error)
    throw std::runtime_error(absl::StrCat("checkpoints cannot be saved in ",
                                          dir.native(), ": ", error.message()));
  if (run.steps == 0 && task.resume_from.empty() &&
      std::filesystem::exists(dir / "last.ckpt")) {
    throw std::invalid_argument(absl::StrCat(
        "a new fit would write over ", (dir / "last.ckpt").native(),
        ". Resume from it, remove it, or take another checkpoint_dir"));
  }
  // Remove the partial files that killed fits have left.
  for (const auto& entry : std::filesystem::directory_iterator(dir, error)) {
    const std::string name = entry.path().filename();
    if ((name.starts_with("last.") || name.starts_with("best.")) &&
        absl::StrContains(name, ".ckpt.") && name.ends_with(".partial")) {
      std::filesystem::remove(entry, error);
    }
  }
}

void SaveFit(const Task& task, TrainingRun& run, Progress& progress) {
  const std::filesystem::path dir =
      std::filesystem::absolute(task.options.checkpoint_dir).lexically_normal();
  Checkpoint checkpoint{.weights = run.model->GetWeights(),
                        .progress = progress,
                        .generators = GatherGenerators(run)};
  const std::optional<double> value =
      Monitored(task.options.monitor, run.metrics);
  const bool best = value && *value < progress.best_value.value_or(INFINITY);
  if (best) checkpoint.progress.best_value = value;
  if (best || !progress.best_value) {
    checkpoint.progress.best_checkpoint =
        dir / (best ? "best.ckpt" : "last.ckpt");
  }

  const auto save = [&] {
    if (run.rank == 0) {
      std::ostringstream bytes;
      torch::save(*run.optimizer, bytes);
      checkpoint.optimizer = std::move(bytes).str();
      checkpoint.optimizer_class = ClassOf(*run.optimizer);
      checkpoint.optimizer_groups = GroupsOf(run);
      for (const auto& [name, callback] : NamedCallbacks(task.options)) {
        checkpoint.callbacks[name] = callback->SaveState();
      }
      // best.ckpt comes first, so that last.ckpt never names a missing file.
      if (best) WriteCheckpoint(dir / "best.ckpt", checkpoint);
      WriteCheckpoint(dir / "last.ckpt", checkpoint);
    }
    progress = checkpoint.progress;
    run.best_checkpoint = progress.best_checkpoint;
  };
  RpcPlugin defaults;
  RpcPlugin& plugin = run.rpc_plugin != nullptr ? *run.rpc_plugin : defaults;
  plugin.SaveModel(run, dir / "last.ckpt", save);
  plugin.Barrier(run);
  // This error comes after the save, so that the epoch is not lost.
  if (!value && !task.options.monitor.empty())
    RefuseMonitor(task.options.monitor, run.metrics);
}

Progress ResumeFit(const Task& task, const TrainingRun& run) {
  const Checkpoint checkpoint = ReadCheckpoint(task.resume_from);
  if (checkpoint.optimizer.empty()) {
    throw std::invalid_argument(
        task.resume_from.native() +
        " has only weights. Load them with ReadWeights()");
  }
  const auto require_same = [&](std::string_view what, const std::string& saved,
                                const std::string& own) {
    if (saved == own) return;
    throw std::invalid_argument(
        absl::StrCat(task.resume_from.native(), " is for ", what, saved,
                     ", and the model has ", own,
                     ". Load only its weights, with ReadWeights()"));
  };
  require_same("", checkpoint.optimizer_class, ClassOf(*run.optimizer));
  require_same("the parameter groups ", checkpoint.optimizer_groups,
               GroupsOf(run));
  run.model->LoadWeights(checkpoint.weights, Strictness::kStrict);
  torch::load(*run.optimizer, checkpoint.optimizer.data(),
              checkpoint.optimizer.size(), run.device);
  for (const auto& [name, callback] : NamedCallbacks(task.options)) {
    if (checkpoint.callbacks.contains(name))
      callback->LoadState(checkpoint.callbacks.at(name));
  }
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(
      checkpoint.generators.at(run.rank % checkpoint.generators.size()));
  return checkpoint.progress;
}

}  // namespace lockstep::internal::inline train
