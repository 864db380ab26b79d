// Two linear layers whose hidden units are split among the ranks. This is the
// code under test, and knows nothing of Lockstep.

#ifndef EXAMPLES_TENSOR_PARALLEL_PARALLEL_MLP_H_
#define EXAMPLES_TENSOR_PARALLEL_PARALLEL_MLP_H_

#include <cstdint>

#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
#include "torch/nn/modules/linear.h"

namespace example {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

class ParallelMlpImpl : public torch::nn::Module {
 public:
  // Without a group, this process has all `hidden` units. With one, its size
  // must divide their number.
  ParallelMlpImpl(int64_t features, int64_t hidden, Group group = {});

  // Every rank must call it, with the same input. All get the whole output.
  at::Tensor forward(const at::Tensor& input);

 private:
  Group group_;
  torch::nn::Linear up_ = nullptr;
  torch::nn::Linear down_ = nullptr;
};
TORCH_MODULE(ParallelMlp);

}  // namespace example

#endif  // EXAMPLES_TENSOR_PARALLEL_PARALLEL_MLP_H_
