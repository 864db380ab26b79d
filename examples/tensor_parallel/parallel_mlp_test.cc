#include "parallel_mlp.h"

#include <string>

#include "lockstep/torch.h"
#include "torch/nn/modules/container/sequential.h"

namespace example {
namespace {

using ::lockstep::Batch;
using ::lockstep::World;
using ::torch::nn::Sequential;

// The layer before the MLP shows whether its input gets the right gradient.
Sequential NewModel(const Group& group) {
  return Sequential(torch::nn::Linear(4, 8), ParallelMlp(8, 12, group));
}

at::Tensor Loss(Sequential& model, const Batch& batch) {
  return at::mse_loss(model->forward(batch[0]), batch[1]);
}

// What this rank holds of a parameter of the whole model.
at::Tensor OwnPart(const std::string& name, const at::Tensor& whole) {
  const int ranks = lockstep::WorldSize();
  if (name.starts_with("1.up.")) return whole.chunk(ranks, 0)[lockstep::Rank()];
  if (name == "1.down.weight") return whole.chunk(ranks, 1)[lockstep::Rank()];
  return whole;
}

lockstep::Scheme Split(Sequential& /*whole*/) {
  Sequential model = NewModel(lockstep::Group());
  const auto step = [model](const Batch& batch) mutable {
    at::Tensor loss = Loss(model, batch);
    loss.backward();
    return loss;
  };
  return {.step = step, .model = model.ptr(), .part = OwnPart};
}

DIST_TEST(ParallelMlp, TrainsAsOneProcessDoes, World(1, 2, 3)) {
  const Batch batch = {at::randn({6, 4}), at::randn({6, 8})};
  EXPECT_PARITY([] { return NewModel({}); }, batch, Loss, Split);
}

// SameSeed() makes all ranks draw the same bias and the same input.
DIST_TEST(ParallelMlp, GivesAllRanksTheSameOutput, World(2).SameSeed()) {
  ParallelMlp mlp(8, 12, lockstep::Group());
  EXPECT_REPLICATED(mlp(at::randn({6, 8})));
}

// The checker needs no set-up. FailsWith() makes its finding the test.
DIST_TEST(ParallelMlp, NeedsTheSameRowsOnAllRanks,
          World(2).FailsWith(lockstep::FailureKind::kCollectiveMismatch,
                             {"float32[7, 8]", "parallel_mlp.cc:"})) {
  ParallelMlp mlp(8, 12, lockstep::Group());
  mlp(at::randn({6 + lockstep::Rank(), 8}));
}

}  // namespace
}  // namespace example
