// A module that knows its loss and its optimizer.

#ifndef LOCKSTEP_TRAIN_TRAINABLE_MODULE_H_
#define LOCKSTEP_TRAIN_TRAINABLE_MODULE_H_

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "lockstep/parallel/tensor_types.h"
#include "torch/nn/module.h"
#include "torch/optim/optimizer.h"

namespace lockstep {

// Tensors whose first dimension is the row, such as inputs and targets. A step
// gets a Batch with some rows of each of them, on the model's device.
using Dataset = std::vector<at::Tensor>;

// Named tensors of any shape. Those that a trainer returns are float64, on the
// CPU.
using Metrics = std::map<std::string, at::Tensor>;

// The trainer's name for a model's parameters and buffers.
using Weights = ModelState;

enum class Strictness {
  kStrict,
  kLenient,  // A missing or an extra name is no error.
};

// A trainer calls these functions on each rank's own copy of the module, which
// is in a worker if the strategy launches.
class TrainableModule : public torch::nn::Module {
 public:
  // Returns the mean loss over the batch's rows.
  virtual at::Tensor TrainingStep(const Batch& batch) = 0;

  // These return means over the batch's rows. By default they return the loss,
  // as "val_loss" and "test_loss".
  virtual Metrics ValidationStep(const Batch& batch);
  virtual Metrics TestStep(const Batch& batch);

  // The trainer calls this after it has moved the module to its device.
  virtual std::unique_ptr<torch::optim::Optimizer> MakeOptimizer() = 0;

  // A trainer calls it on all ranks or on none, so it may communicate,
  // except with an RPC plugin whose workers return.
  virtual Weights GetWeights() const;

  // Copies the values. Throws std::invalid_argument, and changes nothing, if a
  // shape differs.
  virtual void LoadWeights(const Weights& weights, Strictness strictness);
};

// Returns the weights in a trainer's checkpoint. Throws std::runtime_error if
// the file is missing, damaged or not such a checkpoint.
Weights ReadWeights(const std::filesystem::path& checkpoint);

}  // namespace lockstep

#endif  // LOCKSTEP_TRAIN_TRAINABLE_MODULE_H_
