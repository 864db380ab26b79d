// Helpers for the sharding and parity suites.

#ifndef LOCKSTEP_SUITES_MODELS_SHARDING_CHECKS_H_
#define LOCKSTEP_SUITES_MODELS_SHARDING_CHECKS_H_

#include <memory>
#include <string>
#include <vector>

#include "lockstep/torch.h"
#include "suites/models/sharding_models.h"
#include "torch/optim/adam.h"
#include "torch/optim/sgd.h"

namespace lockstep {

// For float64 results whose sums were taken in another order.
inline constexpr Tolerance kRounding = {.rtol = 1e-9, .atol = 1e-9};

inline at::TensorOptions Float64() {
  return at::device(Device()).dtype(at::kDouble);
}

// Matches a function that throws a c10::Error that contains all of `texts`.
template <typename... Texts>
auto Refuses(const Texts&... texts) {
  return testing::ThrowsMessage<c10::Error>(
      testing::AllOf(testing::HasSubstr(texts)...));
}

// The weight decay changes a parameter whose gradient is zero, but not one that
// has no gradient, so tests can tell the two apart.
inline std::shared_ptr<torch::optim::Optimizer> Momentum(
    const std::vector<at::Tensor>& parameters) {
  return std::make_shared<torch::optim::SGD>(
      parameters,
      torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.01));
}
inline std::shared_ptr<torch::optim::Optimizer> Adam(
    const std::vector<at::Tensor>& parameters) {
  return std::make_shared<torch::optim::Adam>(parameters,
                                              torch::optim::AdamOptions(0.01));
}

// Runs the backward pass, and returns `loss`.
inline at::Tensor Backward(const at::Tensor& loss) {
  loss.backward();
  return loss;
}

// How many collectives this rank has made in the world's group.
inline uint64_t Collectives() {
  return Group()->getDefaultBackend()->getSequenceNumberForGroup();
}

}  // namespace lockstep

#endif  // LOCKSTEP_SUITES_MODELS_SHARDING_CHECKS_H_
