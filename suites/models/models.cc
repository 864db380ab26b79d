#include "suites/models/models.h"

#include "lockstep/parallel/tie_weights.h"
#include "torch/optim/sgd.h"

namespace lockstep {

Dataset MakeData(int64_t rows) {
  const at::Tensor inputs =
      (at::arange(rows * 4, at::kDouble) * 0.7).sin().view({rows, 4});
  return {inputs, inputs.roll(1, 1).square() - 0.3};
}

TiedNet::TiedNet() {
  first = register_module("first", torch::nn::Linear(4, 4));
  second = register_module("second", torch::nn::Linear(4, 4));
  TieWeights(*this, second->weight, first->weight);
  small = register_buffer("small", at::zeros({3}, at::kLong));
  large = register_buffer("large", at::zeros({1024, 512}));
  column = register_buffer("column", large.select(1, 3));
}

at::Tensor TiedNet::TrainingStep(const Batch& batch) {
  return at::mse_loss(forward(batch[0].to(at::kFloat)),
                      batch[1].to(at::kFloat));
}

std::unique_ptr<torch::optim::Optimizer> TiedNet::MakeOptimizer() {
  return std::make_unique<torch::optim::SGD>(parameters(), 0.1);
}

Regression::Regression(double dropout) : dropout_(dropout) {
  hidden = register_module("hidden", torch::nn::Linear(4, 6));
  output = register_module("output", torch::nn::Linear(6, 4));
  Module::to(at::kDouble);
}

at::Tensor Regression::forward(const at::Tensor& input) {
  return output(at::dropout(hidden(input).tanh(), dropout_, is_training()));
}

at::Tensor Regression::TrainingStep(const Batch& batch) {
  return at::mse_loss(forward(batch[0]), batch[1]);
}

std::unique_ptr<torch::optim::Optimizer> Regression::MakeOptimizer() {
  return std::make_unique<torch::optim::SGD>(
      parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
}

Weights CopyOf(const Weights& weights) {
  Weights copy;
  for (const auto& [name, tensor] : weights) copy[name] = tensor.cpu().clone();
  return copy;
}

void ExpectSameWeights(const Weights& actual, const Weights& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    EXPECT_THAT(actual.at(name).cpu(),
                TensorNear(tensor.cpu(), {.rtol = 0, .atol = 1e-12}))
        << name;
  }
}

Weights ReferenceFit(const Dataset& data, const SamplerOptions& sampler,
                     int64_t epochs) {
  const Portable<Regression> model = NewModel();
  const auto optimizer = model->MakeOptimizer();
  for (int64_t epoch = 0; epoch < epochs; ++epoch) {
    const Sampler batches(data[0].size(0), 1, sampler, epoch);
    for (int64_t i = 0; i < batches.batches(); ++i) {
      const at::Tensor rows = at::tensor(batches.Rows(i));
      optimizer->zero_grad();
      model->TrainingStep({data[0].index({rows}), data[1].index({rows})})
          .backward();
      optimizer->step();
    }
  }
  return model->GetWeights();
}

}  // namespace lockstep
