// Saves and loads a model that has units of "lockstep/parallel/sharded.h", or a
// plain one. Either kind of checkpoint loads on any number of ranks, into a
// model with other units, and into the plain model.
//
//   lockstep::SaveShardedCheckpoint(*net, "run/latest", &optimizer);
//   ...
//   lockstep::LoadCheckpoint(*net, "run/latest", &optimizer);
//
// The units must have one group. Every rank of it must make these calls, with a
// path that all can reach, and each collective blocks for at most its timeout.
// If one rank fails, all throw c10::Error. A model without units needs no peer:
// one rank is enough to save it.
//
// What is not cut, such as a buffer, is saved as rank 0 has it. A save throws
// for a trainable parameter outside the units that has a gradient or differs
// between the ranks, as that was never averaged.
//
// The optimizer may be SGD, Adam, AdamW, RMSprop or Adagrad. Its state is
// saved, and so are the options of each parameter group, such as the learning
// rate.

#ifndef LOCKSTEP_PARALLEL_SHARDED_CHECKPOINT_H_
#define LOCKSTEP_PARALLEL_SHARDED_CHECKPOINT_H_

#include <filesystem>

#include "torch/nn/module.h"
#include "torch/optim/optimizer.h"

namespace lockstep {

// Rank 0 gathers the whole state into its CPU memory, and writes one file.
// Whatever fails or dies, `file` is either what it was before or the whole new
// checkpoint.
void SaveFullCheckpoint(const torch::nn::Module& root,
                        const std::filesystem::path& file,
                        const torch::optim::Optimizer* optimizer = nullptr);

// Each rank writes its own shards into `folder`. An earlier checkpoint there
// stays whole until the new one is, and is then removed.
void SaveShardedCheckpoint(const torch::nn::Module& root,
                           const std::filesystem::path& folder,
                           const torch::optim::Optimizer* optimizer = nullptr);

// Loads either kind. Names and shapes must be the model's; dtypes are
// converted. If it throws, the model and the optimizer are as they were, on all
// ranks. Each rank reads all of a full checkpoint, and of a sharded one the
// files that hold its pieces. Load only files that you trust.
//
// Each parameter group takes the options with which its parameters were saved,
// which must be the same for all of them. A checkpoint of format version 1 has
// no options, and leaves the optimizer's as they are.
void LoadCheckpoint(torch::nn::Module& root, const std::filesystem::path& path,
                    torch::optim::Optimizer* optimizer = nullptr);

}  // namespace lockstep

#endif  // LOCKSTEP_PARALLEL_SHARDED_CHECKPOINT_H_
