#include "pipeline.h"

#include <cstdint>
#include <memory>
#include <string>

#include "lockstep/torch.h"
#include "torch/nn/modules/activation.h"
#include "torch/nn/modules/linear.h"

namespace example {
namespace {

using ::lockstep::Backend;
using ::lockstep::Batch;
using ::lockstep::World;
using ::torch::nn::Sequential;

constexpr int kLayers = 12;
constexpr int64_t kWidth = 8;

// Gloo has no batches. The cases on real NCCL skip without their GPUs.
template <typename... Sizes>
World OnNccl(Sizes... sizes) {
  return World(sizes...).Backends(Backend::kNcclOnCpu, Backend::kNccl);
}

// Every second layer is an activation.
Sequential NewLayers(int count) {
  Sequential layers;
  for (int i = 0; i < count; i += 2) {
    layers->push_back(torch::nn::Linear(kWidth, kWidth));
    layers->push_back(torch::nn::Tanh());
  }
  layers->to(lockstep::Device());
  return layers;
}

Batch NewBatch() {
  return {at::randn({8, kWidth}, lockstep::Device()),
          at::randn({8, kWidth}, lockstep::Device())};
}

at::Tensor Loss(Sequential& model, const Batch& batch) {
  return at::mse_loss(model->forward(batch[0]), batch[1]);
}

class Pipeline : public testing::TestWithParam<int64_t> {};
INSTANTIATE_TEST_SUITE_P(MicroBatches, Pipeline, testing::Values(1, 4),
                         testing::PrintToStringParamName());

DIST_TEST_P(Pipeline, TrainsAsOneProcessDoes, OnNccl(2, 3)) {
  const int count = kLayers / lockstep::WorldSize();
  const auto split = [&](Sequential& /*whole*/) {
    const Sequential own = NewLayers(count);
    const auto stage = std::make_shared<Stage>(own, lockstep::Group());
    // Each stage numbers its layers from 0.
    const auto plain_name = [count](const std::string& name) {
      return std::to_string(std::stoi(name) + count * lockstep::Rank()) +
             name.substr(name.find('.'));
    };
    return lockstep::Scheme{.step =
                                [stage](const Batch& batch) {
                                  return stage->Step(batch[0], batch[1],
                                                     GetParam());
                                },
                            .model = own.ptr(),
                            .plain_name = plain_name};
  };
  EXPECT_PARITY([] { return NewLayers(kLayers); }, NewBatch, Loss, split);
}

DIST_TEST_P(Pipeline, SendsEachActivationAndGradientOnce, OnNccl(4)) {
  const lockstep::Mesh mesh({{"dp", 2}, {"pp", 2}});
  Stage stage(NewLayers(2), mesh.group("pp"));
  const Batch batch = NewBatch();
  const lockstep::CallLog log;
  stage.Step(batch[0], batch[1], GetParam());
  const auto bytes = static_cast<int64_t>(batch[0].nbytes());
  EXPECT_THAT(log.calls(),
              testing::Each(lockstep::IsCall(testing::AnyOf("send", "recv"),
                                             bytes / GetParam(), "pp")));
  EXPECT_EQ(log.bytes(), 2 * bytes);
}

}  // namespace
}  // namespace example
