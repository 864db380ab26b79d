#include "lockstep/train/trainable_module.h"

#include <stdexcept>

#include "lockstep/train/internal/checkpoint.h"

namespace lockstep {
namespace {

Weights WeightsOf(const torch::nn::Module& module) {
  Weights weights;
  for (const auto& item : module.named_parameters())
    weights[item.key()] = item->detach();
  for (const auto& item : module.named_buffers())
    weights[item.key()] = item->detach();
  return weights;
}

}  // namespace

Metrics TrainableModule::ValidationStep(const Batch& batch) {
  return {{"val_loss", TrainingStep(batch)}};
}

Metrics TrainableModule::TestStep(const Batch& batch) {
  return {{"test_loss", TrainingStep(batch)}};
}

Weights TrainableModule::GetWeights() const { return WeightsOf(*this); }

void TrainableModule::LoadWeights(const Weights& weights,
                                  Strictness strictness) {
  const Weights own = WeightsOf(*this);
  const auto require = [&](bool holds, const auto&... problem) {
    if (holds) return;
    throw std::invalid_argument(
        c10::str("the weights do not fit ", name(), ": ", problem...));
  };
  const bool lenient = strictness == Strictness::kLenient;
  for (const auto& [key, tensor] : own) {
    require(lenient || weights.contains(key), "they lack \"", key, "\"");
  }
  for (const auto& [key, tensor] : weights) {
    require(lenient || own.contains(key), "it has no \"", key, "\"");
    if (!own.contains(key)) continue;
    require(tensor.sizes() == own.at(key).sizes(), "\"", key,
            "\" has the shape ", tensor.sizes(), ", and the module needs ",
            own.at(key).sizes());
  }
  for (const auto& [key, tensor] : weights) {
    if (own.contains(key)) own.at(key).copy_(tensor.detach());
  }
}

Weights ReadWeights(const std::filesystem::path& checkpoint) {
  return internal::ReadCheckpoint(checkpoint).weights;
}

}  // namespace lockstep
