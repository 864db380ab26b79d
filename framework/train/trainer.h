// A small trainer, which is here to be tested and to show how to test.
//
//   auto model = lockstep::MakePortable<Regression>(/*features=*/8);
//   lockstep::Trainer trainer({.strategy = lockstep::Strategy::kDdpSpawn,
//                              .devices = 2,
//                              .limits = {.epochs = 3}});
//   trainer.Fit(model, {inputs, targets});
//   lockstep::Metrics metrics = trainer.Test(model, {new_inputs, new_targets});
//
// Ranks weigh their losses by their rows, so each step is the one that a single
// process takes with all their rows, even where the rows do not divide evenly.
//
// Where ranks already exist, all must make each call. A call blocks until its
// work is done, and for at most `group_timeout` on a peer. A strategy that
// launches needs InitLauncher(), moves the data to shared memory, and throws
// LaunchError for what goes wrong in a worker. Needs neither GoogleTest nor the
// harness.

#ifndef LOCKSTEP_TRAIN_TRAINER_H_
#define LOCKSTEP_TRAIN_TRAINER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/launch/launcher.h"
#include "lockstep/parallel/ddp.h"
#include "lockstep/train/callback.h"
#include "lockstep/train/rpc_plugin.h"
#include "lockstep/train/sampler.h"
#include "lockstep/train/strategy.h"
#include "lockstep/train/trainable_module.h"

namespace lockstep {

struct TrainerLimits {
  // These are totals, which include the epochs and steps before a resumed
  // checkpoint. A fit ends at the first limit that it reaches, or after one
  // epoch if neither is given.
  std::optional<int64_t> epochs;
  std::optional<int64_t> steps;
  // The most batches in each epoch, and in each validation or test.
  std::optional<int64_t> train_batches;
  std::optional<int64_t> eval_batches;
};

struct TrainerOptions {
  Strategy strategy = Strategy::kSingle;
  // The number of devices on each node. Strategy says how they are used.
  int devices = 1;
  // Whether to use GPUs and NCCL, in place of the CPU and Gloo.
  bool gpu = false;

  SamplerOptions sampler;
  TrainerLimits limits;
  DdpOptions ddp;

  // If given, rank 0 writes last.ckpt there after each epoch and at the end. It
  // also writes best.ckpt when the metric `monitor` is the lowest so far. A new
  // fit refuses a folder that has a last.ckpt.
  std::filesystem::path checkpoint_dir;
  // The metric that picks the best checkpoint. If this is empty, it is
  // "val_loss" where there is one, and otherwise the last checkpoint counts as
  // the best.
  std::string monitor;

  std::vector<Portable<Callback>> callbacks;
  // Used only in fits, and not allowed with Strategy::kSingle.
  Portable<RpcPlugin> rpc_plugin;

  // Whether a fit shows its progress, if stderr is a terminal.
  bool progress = true;
  // How long a rank waits for its peers, to connect and in each collective.
  absl::Duration group_timeout = absl::Minutes(30);
};

// The constructor works out from the strategy and the cluster whether this
// process is a rank or launches workers. Each call then runs the same code on
// every rank: it connects the group, moves the model to the rank's device,
// gives it rank 0's weights, and loops over the batches. Gradients are averaged
// by DistributedDataParallel. Launched workers get a copy of the model and the
// callbacks, and the first worker's weights, metrics and callback state are
// copied back when they end.
class Trainer {
 public:
  // Reads the cluster's environment variables, but connects nothing. A strategy
  // for ranks that already exist uses `group` if it is given. Throws
  // std::invalid_argument for options that make no sense or that the machine
  // cannot meet.
  explicit Trainer(TrainerOptions options,
                   c10::intrusive_ptr<c10d::ProcessGroup> group = nullptr);
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  ~Trainer();

  // Trains `model`, validates after each epoch if there is data for it, and
  // returns metrics(). With the same data and options, a fit that resumes from
  // a checkpoint ends as one that never stopped, random numbers on GPUs apart.
  // A stop within an epoch adds a validation, which callbacks see and which may
  // give the best checkpoint.
  //
  // A second fit of one model goes on where the first ended. A strategy that
  // launches refuses any second fit, as the optimizer ended with its workers.
  Metrics Fit(const Portable<TrainableModule>& model, const Dataset& train,
              const Dataset& validation = {},
              const std::filesystem::path& resume_from = {});

  // These return the means of the metrics over all rows, with rank 0's weights.
  Metrics Validate(const Portable<TrainableModule>& model, const Dataset& data);
  Metrics Test(const Portable<TrainableModule>& model, const Dataset& data);

  // Raise these limits to let a second fit go on.
  TrainerLimits& limits();

  // The latest value of each metric, and how many epochs and steps are
  // complete.
  const Metrics& metrics() const;
  int64_t epochs() const;
  int64_t steps() const;
  // The path of the best checkpoint, which is empty until one is written.
  const std::filesystem::path& best_checkpoint() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_TRAIN_TRAINER_H_
