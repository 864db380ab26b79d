// DDP and every kind of sharding train both models as one process does.

#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "lockstep/parallel/ddp.h"
#include "suites/models/sharding_checks.h"

namespace lockstep {
namespace {

constexpr int kSteps = 5;

// A missing Sharding means DDP.
using Case = std::tuple<ExampleKind, std::optional<Sharding>>;

class Training : public ShardingTest, public testing::WithParamInterface<Case> {
 protected:
  static ExampleKind Kind() { return std::get<0>(GetParam()); }

  // The step takes the whole batch.
  static Scheme Distribute(const at::TensorOptions& options) {
    if (const std::optional<Sharding> sharding = std::get<1>(GetParam())) {
      const ExampleModel model =
          MakeTrainableExample(Kind(), Units(*sharding), options);
      return {[model](const Batch& batch) {
                return Backward(model.loss(OwnRows(batch)));
              },
              model.root};
    }
    const ExampleModel model = MakeExample(Kind(), std::nullopt, options);
    const auto ddp =
        std::make_shared<DistributedDataParallel<torch::nn::Module>>(model.root,
                                                                     Group());
    return {
        [=](const Batch& batch) {
          return Backward(ddp->Run([&] { return model.loss(OwnRows(batch)); }));
        },
        model.root};
  }

  static void ExpectParity(at::ScalarType dtype, decltype(&Adam) optimizer) {
    const at::TensorOptions options = at::device(Device()).dtype(dtype);
    EXPECT_PARITY([&] { return MakeExample(Kind(), std::nullopt, options); },
                  ExampleBatch(Kind(), options, Seed()),
                  [](ExampleModel& model, const Batch& batch) {
                    return model.loss(batch);
                  },
                  [&](ExampleModel&) { return Distribute(options); },
                  {.steps = kSteps, .optimizer = optimizer});
  }
};
DIST_SUITE(Training, ShardingTest::Worlds());

std::string NameOf(const testing::TestParamInfo<Case>& info) {
  const auto& [kind, sharding] = info.param;
  return testing::PrintToString(kind) + "_" +
         (sharding ? testing::PrintToString(*sharding) : "ddp");
}

INSTANTIATE_TEST_SUITE_P(
    , Training,
    testing::Combine(
        testing::Values(ExampleKind::kNested, ExampleKind::kTransformer),
        testing::Values(std::nullopt, Sharding::kFull,
                        Sharding::kGradientsAndOptimizer, Sharding::kNone)),
    NameOf);

TEST_P(Training, HasParityInFloat32AndBfloat16) {
  ExpectParity(at::kFloat, Momentum);
  ExpectParity(at::kBFloat16, Adam);
}

// This compares the final weights directly. Unlike the parity check, it never
// copies values from one model to the other.
TEST_P(Training, EndsWhereOneProcessDoes) {
  for (const auto make_optimizer : {Momentum, Adam}) {
    const ExampleModel plain = MakeExample(Kind(), std::nullopt, Float64());
    const Scheme scheme = Distribute(Float64());
    const auto optimizers = {make_optimizer(plain.root->parameters()),
                             make_optimizer(scheme.model->parameters())};
    for (int step = 0; step < kSteps; ++step) {
      const Batch batch = ExampleBatch(Kind(), Float64(), step);
      for (const auto& optimizer : optimizers) optimizer->zero_grad();
      plain.loss(batch).backward();
      scheme.step(batch);
      for (const auto& optimizer : optimizers) optimizer->step();
    }
    EXPECT_TRUE(SameState(*scheme.model, *plain.root, kRounding));
    EXPECT_FALSE(SameState(*scheme.model,
                           *MakeExample(Kind(), std::nullopt, Float64()).root,
                           {.atol = 1e-2}));
    const SummonFullParams summon(*scheme.model);
    EXPECT_REPLICATED(scheme.model);
  }
}

}  // namespace
}  // namespace lockstep
