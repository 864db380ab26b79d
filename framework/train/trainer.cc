#include "lockstep/train/trainer.h"

#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/groups/internal/connect/membership.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/runif/machine.h"
#include "lockstep/train/internal/launched.h"
#include "lockstep/train/internal/layout.h"

namespace lockstep {
namespace {

using internal::Task;

template <typename... Parts>
void Require(bool holds, const Parts&... problem) {
  if (!holds)
    throw std::invalid_argument(absl::StrCat("Trainer: ", problem...));
}

void CheckOptions(const TrainerOptions& options) {
  const auto at_least = [](const char* name, std::optional<int64_t> value,
                           int64_t least) {
    Require(value.value_or(least) >= least, name, " is ", value.value_or(least),
            ", and must be at least ", least);
  };
  at_least("sampler.batch_size", options.sampler.batch_size, 1);
  at_least("limits.epochs", options.limits.epochs, 0);
  at_least("limits.steps", options.limits.steps, 0);
  at_least("limits.train_batches", options.limits.train_batches, 1);
  at_least("limits.eval_batches", options.limits.eval_batches, 0);
  Require(options.group_timeout > absl::ZeroDuration(),
          "group_timeout must be positive");
  for (const Portable<Callback>& callback : options.callbacks) {
    Require(callback.get() != nullptr, "a callback is null");
  }
  Require(!options.rpc_plugin || options.strategy != Strategy::kSingle,
          "an RPC plugin needs a strategy other than single");
}

void CheckData(const char* name, const Dataset& data) {
  Require(!data.empty(), "the ", name, " has no tensor");
  for (size_t i = 0; i < data.size(); ++i) {
    Require(data[i].defined() && data[i].dim() > 0 && data[i].size(0) > 0,
            "tensor ", i, " of the ", name, " has no rows");
    Require(data[i].size(0) == data[0].size(0), "tensor ", i, " of the ", name,
            " has ", data[i].size(0), " rows, and tensor 0 has ",
            data[0].size(0));
  }
}

int GpuFor(const c10d::ProcessGroup& group) {
  if (const std::optional<c10::Device> device = group.getBoundDeviceId())
    return device->index();
  const Cluster cluster = internal::OrThrow(DetectCluster());
  Require(cluster.kind != ClusterKind::kLocal || group.getSize() == 1,
          "nothing says which GPU this rank takes. Call setBoundDeviceId() on "
          "the group");
  return cluster.local_rank;
}

Cluster ClusterFor(const TrainerOptions& options,
                   const internal::GroupPtr& group) {
  const Strategy strategy = options.strategy;
  if (group) {
    Require(strategy == Strategy::kDdp || strategy == Strategy::kDdp2 ||
                strategy == Strategy::kDdpCpu,
            "the strategy ", NameOf(strategy), " takes no group");
    return {.rank = group->getRank(),
            .world_size = group->getSize(),
            .local_rank = options.gpu ? GpuFor(*group) : 0};
  }
  return strategy == Strategy::kSingle ? Cluster()
                                       : internal::OrThrow(DetectCluster());
}

}  // namespace

struct Trainer::State {
  Metrics Run(const Task& task);
  Metrics RunHere(const Task& task);
  Metrics RunInWorkers(const Task& task);

  TrainerOptions options;
  internal::Layout layout;
  internal::GroupPtr group;
  std::optional<internal::Membership> membership;
  internal::History history;
  Portable<TrainableModule> fitted;
  std::filesystem::path best_checkpoint;
};

Metrics Trainer::State::Run(const Task& task) {
  CheckOptions(options);
  Require(task.model.get() != nullptr, "the model is null");
  CheckData("data", task.data);
  if (!task.validation.empty()) CheckData("validation data", task.validation);
  Metrics metrics = layout.start ? RunInWorkers(task) : RunHere(task);
  best_checkpoint = history.progress.best_checkpoint;
  return metrics;
}

Metrics Trainer::State::RunHere(const Task& task) {
  internal::RankContext context{.rank = layout.cluster.rank,
                                .world_size = layout.cluster.world_size};
  context.devices.assign(layout.devices, c10::kCPU);
  for (size_t i = 0; i < layout.gpus.size(); ++i) {
    context.devices[i] = {c10::kCUDA,
                          static_cast<c10::DeviceIndex>(layout.gpus[i])};
  }
  context.connect = [&] {
    if (group || context.world_size == 1) return group;
    if (!membership) {
      membership.emplace(
          internal::Membership::Options{.place = layout.cluster,
                                        .device = context.devices[0],
                                        .timeout = options.group_timeout});
    }
    return membership->group();
  };
  return RunTask(task, context, history);
}

Metrics Trainer::State::RunInWorkers(const Task& task) {
  auto launch = Launcher({.ranks = layout.devices,
                          .start = *layout.start,
                          .gpus = layout.gpus,
                          .group_timeout = options.group_timeout,
                          .connect_lazily = true,
                          .nodes = layout.cluster})
                    .Start(internal::WorkOnTask, task, history.progress);
  const internal::WorkerOutput output = launch.Wait()[0].value();
  TakeOutput(output, task);
  history.progress = output.progress;
  return output.returned;
}

Trainer::Trainer(TrainerOptions options,
                 c10::intrusive_ptr<c10d::ProcessGroup> group)
    : state_(std::make_unique<State>()) {
  CheckOptions(options);
  const Strategy strategy = options.strategy;
  state_->layout = internal::LayOut(
      group && strategy == Strategy::kDdpCpu && !options.gpu ? Strategy::kDdp
                                                             : strategy,
      options.devices,
      options.gpu ? std::optional(ThisMachine().gpus) : std::nullopt,
      ClusterFor(options, group));
  state_->options = std::move(options);
  state_->group = std::move(group);
}

Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

Metrics Trainer::Fit(const Portable<TrainableModule>& model,
                     const Dataset& train, const Dataset& validation,
                     const std::filesystem::path& resume_from) {
  State& state = *state_;
  if (state.layout.start && state.fitted) {
    throw std::logic_error(
        absl::StrCat("Trainer: Fit() was called twice with the strategy ",
                     NameOf(state.options.strategy),
                     ". The optimizer's state ended with the first fit's "
                     "workers, so the second could not go on from there. Make "
                     "a new Trainer, and resume from a checkpoint"));
  }
  if (model.get() != state.fitted.get()) state.history = {};
  if (!state.layout.start) state.fitted = model;
  Metrics metrics = state.Run({TrainerStage::kFit, state.options, model, train,
                               validation, resume_from});
  state.fitted = model;
  return metrics;
}

Metrics Trainer::Validate(const Portable<TrainableModule>& model,
                          const Dataset& data) {
  return state_->Run({TrainerStage::kValidate, state_->options, model, data});
}

Metrics Trainer::Test(const Portable<TrainableModule>& model,
                      const Dataset& data) {
  return state_->Run({TrainerStage::kTest, state_->options, model, data});
}

TrainerLimits& Trainer::limits() { return state_->options.limits; }
const Metrics& Trainer::metrics() const {
  return state_->history.progress.metrics;
}
int64_t Trainer::epochs() const { return state_->history.progress.epochs; }
int64_t Trainer::steps() const { return state_->history.progress.steps; }
const std::filesystem::path& Trainer::best_checkpoint() const {
  return state_->best_checkpoint;
}

}  // namespace lockstep
