#include "parallel_mlp.h"

#include <utility>
#include <vector>

namespace example {
namespace {

at::Tensor SumOverRanks(const at::Tensor& part, const Group& group) {
  std::vector<at::Tensor> sum = {part.detach().clone()};
  group->allreduce(sum)->wait();
  return sum[0];
}

}  // namespace

ParallelMlpImpl::ParallelMlpImpl(int64_t features, int64_t hidden, Group group)
    : group_(std::move(group)) {
  const int ranks = group_ ? group_->getSize() : 1;
  TORCH_CHECK(hidden % ranks == 0, ranks, " ranks cannot share ", hidden,
              " units");
  up_ = register_module("up", torch::nn::Linear(features, hidden / ranks));
  down_ = register_module("down", torch::nn::Linear(hidden / ranks, features));
}

at::Tensor ParallelMlpImpl::forward(const at::Tensor& input) {
  if (!group_) return down_(up_(input).tanh());

  // Each rank finds only its own units' share of the input's gradient.
  const at::Tensor shared = input.view_as(input);
  if (shared.requires_grad()) {
    shared.register_hook([group = group_](const at::Tensor& gradient) {
      return SumOverRanks(gradient, group);
    });
  }
  const at::Tensor part = at::linear(up_(shared).tanh(), down_->weight);
  // Has the value of the sum, and passes its gradient on to the part.
  const at::Tensor sum = SumOverRanks(part, group_) + (part - part.detach());
  return sum + down_->bias;
}

}  // namespace example
