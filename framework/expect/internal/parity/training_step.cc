#include "lockstep/expect/internal/parity/training_step.h"

#include <algorithm>

#include "ATen/ATen.h"
#include "torch/optim/sgd.h"

namespace lockstep::internal::inline expect {

RandomState::RandomState() {
  std::vector<c10::Device> devices = {c10::kCPU};
  if (!Device().is_cpu()) devices.push_back(Device());
  for (const c10::Device device : devices) {
    const at::Generator& generator =
        at::globalContext().defaultGenerator(device);
    saved_.emplace_back(generator, generator.get_state());
  }
}

void RandomState::Restore() const {
  for (const auto& [generator, state] : saved_)
    at::Generator(generator).set_state(state);
}

bool RandomState::IsCurrent() const {
  return std::ranges::all_of(saved_, [](const auto& each) {
    return each.first.get_state().equal(each.second);
  });
}

std::shared_ptr<torch::optim::Optimizer> OptimizerFor(
    const std::vector<Slot>& slots, const ParityOptions& options) {
  std::vector<at::Tensor> parameters;
  for (const Slot& slot : slots) {
    if (!slot.is_buffer) parameters.push_back(slot.tensor);
  }
  if (!options.optimizer) {
    return std::make_shared<torch::optim::SGD>(
        parameters, torch::optim::SGDOptions(0.01).momentum(0.9));
  }
  std::shared_ptr<torch::optim::Optimizer> optimizer =
      options.optimizer(parameters);
  TORCH_CHECK(optimizer, "EXPECT_PARITY: the options gave a null optimizer");
  return optimizer;
}

Batch CopyOfBatch(Batch batch) {
  for (at::Tensor& tensor : batch) {
    if (tensor.defined())
      tensor =
          tensor.detach().clone().set_requires_grad(tensor.requires_grad());
  }
  return batch;
}

RankPart RanksStep::MeanLoss() const {
  RankPart mean = {.values = at::zeros({1}, at::kDouble)};
  for (const RankPart& loss : losses)
    mean.values = mean.values + loss.values / std::ssize(losses);
  return mean;
}

}  // namespace lockstep::internal::inline expect
