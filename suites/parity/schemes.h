// A small model, and hand-written ways to train it, for tests of the parity
// check.

#ifndef LOCKSTEP_SUITES_PARITY_SCHEMES_H_
#define LOCKSTEP_SUITES_PARITY_SCHEMES_H_

#include <memory>
#include <string>
#include <vector>

#include "suites/models/sharding_checks.h"
#include "torch/nn/modules/linear.h"

namespace lockstep {

struct MlpImpl : torch::nn::Module {
  explicit MlpImpl(at::ScalarType dtype = at::kFloat, int64_t width = 24)
      : up(register_module("up", torch::nn::Linear(6, width))),
        down(register_module("down", torch::nn::Linear(width, 3))) {
    to(Device(), dtype);
  }
  at::Tensor forward(const at::Tensor& input) { return down(up(input).relu()); }

  torch::nn::Linear up;
  torch::nn::Linear down;
};
TORCH_MODULE(Mlp);

inline Mlp NewMlp() { return Mlp(); }

inline Batch MlpBatch(at::ScalarType dtype = at::kFloat, int64_t rows = 24) {
  return {at::randn({rows, 6}).to(Device(), dtype),
          at::randn({rows, 3}).to(Device(), dtype)};
}

inline at::Tensor MlpLoss(Mlp& model, const Batch& batch) {
  return at::mse_loss(model(batch[0]), batch[1]);
}

// Sums `tensor` over all ranks, in place.
inline at::Tensor SumOverRanks(const at::Tensor& tensor) {
  std::vector<at::Tensor> tensors = {tensor};
  Group()->allreduce(tensors)->wait();
  return tensor;
}

// Leaves each gradient as `scale` times its sum over the ranks.
inline at::Tensor DataParallel(Mlp& model, const Batch& batch, double scale) {
  const at::Tensor loss = MlpLoss(model, OwnRows(batch));
  loss.backward();
  for (const at::Tensor& parameter : model->parameters())
    SumOverRanks(parameter.grad()).mul_(scale);
  return loss;
}

inline at::Tensor Averaged(Mlp& model, const Batch& batch) {
  return DataParallel(model, batch, 1.0 / WorldSize());
}

// The first layer is split by its outputs, and the second by its inputs.
inline Scheme TensorParallel(at::ScalarType dtype,
                             bool bias_on_every_rank = false) {
  Mlp model(dtype, 24 / WorldSize());
  const auto step = [=](const Batch& batch) mutable {
    at::Tensor own =
        at::linear(model->up(batch[0]).relu(), model->down->weight);
    if (bias_on_every_rank) own = own + model->down->bias;
    const at::Tensor sum = SumOverRanks(own.detach().clone()).requires_grad_();
    const at::Tensor loss = Backward(at::mse_loss(
        bias_on_every_rank ? sum : sum + model->down->bias, batch[1]));
    own.backward(sum.grad());
    return loss;
  };
  const auto part = [](const std::string& name, const at::Tensor& whole) {
    return name == "down.bias"
               ? whole
               : whole.chunk(WorldSize(),
                             name == "down.weight" ? 1 : 0)[Rank()];
  };
  return {.step = step, .model = model.ptr(), .part = part};
}

}  // namespace lockstep

#endif  // LOCKSTEP_SUITES_PARITY_SCHEMES_H_
