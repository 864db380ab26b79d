// The parity check passes correct schemes of all kinds, and names what is wrong
// with the others.

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/expect/failure_of.h"
#include "suites/models/sharding_checks.h"
#include "suites/parity/schemes.h"
#include "torch/nn/utils/clip_grad.h"

namespace lockstep {
namespace {

using internal::FailureOf;
using internal::Reports;

// The first layer is split by its outputs, and the second by its inputs.
Scheme TensorParallel(at::ScalarType dtype, bool bias_on_every_rank = false) {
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

class EachDtype : public testing::TestWithParam<at::ScalarType> {
 protected:
  static Mlp Make() { return Mlp(GetParam()); }
  const Batch batch_ = MlpBatch(GetParam());
};
INSTANTIATE_TEST_SUITE_P(, EachDtype,
                         testing::Values(at::kDouble, at::kFloat, at::kHalf,
                                         at::kBFloat16),
                         testing::PrintToStringParamName());

DIST_TEST_P(EachDtype, PassesDataAndTensorParallelism, ShardingTest::Worlds()) {
  for (const auto optimizer : {Momentum, Adam}) {
    // Adam's epsilon is zero in float16.
    if (optimizer == Adam && GetParam() == at::kHalf) continue;
    EXPECT_PARITY(Make, batch_, MlpLoss, Averaged,
                  {.steps = 5, .optimizer = optimizer});
    EXPECT_PARITY(Make, batch_, MlpLoss,
                  [](Mlp&) { return TensorParallel(GetParam()); },
                  {.steps = 5, .optimizer = optimizer});
  }
}

DIST_TEST_P(EachDtype, NamesAFactorOfW, ShardingTest::Worlds({2, 3, 4})) {
  const std::string w = std::to_string(WorldSize());
  const auto scaled = [](double scale) {
    return [scale](Mlp& model, const Batch& batch) {
      return DataParallel(model, batch, scale);
    };
  };
  EXPECT_THAT(
      FailureOf([&] { EXPECT_PARITY(Make, batch_, MlpLoss, scaled(1)); }),
      Reports(
          "parity: in step 1 of 3, the gradient of \"up.weight\" on ranks 0",
          "is " + w + " times that of one process (factor W)\n",
          "The loss agrees. 0 of the 4"));
  EXPECT_THAT(FailureOf([&] {
                EXPECT_PARITY(Make, batch_, MlpLoss,
                              scaled(1.0 / WorldSize() / WorldSize()));
              }),
              Reports("\"up.weight\"",
                      "is 1/" + w + " of that of one process (factor 1/W)\n"));
}

class Parity : public testing::Test {
 protected:
  template <typename Distributed>
  std::string Checking(Distributed distributed,
                       const ParityOptions& options = {}) {
    return FailureOf(
        [&] { EXPECT_PARITY(NewMlp, batch_, MlpLoss, distributed, options); });
  }

  Batch batch_ = MlpBatch();
};
DIST_SUITE(Parity, ShardingTest::Worlds({2, 3}));

TEST_F(Parity, NamesAnyOtherConstantFactor) {
  EXPECT_THAT(Checking([](Mlp& model, const Batch& batch) {
                return DataParallel(model, batch, 1.25 / WorldSize());
              }),
              Reports("\"up.weight\"", "is 1.25 times that of one process\n"));
}

TEST_F(Parity, NamesAMissingCollective) {
  EXPECT_THAT(Checking([](Mlp& model, const Batch& batch) {
                return Backward(MlpLoss(model, OwnRows(batch)));
              }),
              Reports("gradient of \"up.weight\"", "differs from that of one",
                      "also differ from each other"));
}

TEST_F(Parity, StartsAtTheFirstTensorAndStepThatDiverge) {
  for (const double error : {1e-3, double{NAN}}) {
    const auto late = [error, step = 0](Mlp& model,
                                        const Batch& batch) mutable {
      const at::Tensor loss = Averaged(model, batch);
      if (++step < 2 || Rank() != 1) return loss;
      model->down->weight.grad()[2][5] += error;
      model->down->bias.mutable_grad().reset();
      return loss;
    };
    EXPECT_THAT(Checking(late),
                Reports("parity: in step 2 of 3, the gradient of "
                        "\"down.weight\" on rank 1 differs",
                        "1 of the 72 elements", "[2, 5] on rank 1",
                        "Also:\n  the gradient of \"down.bias\" on rank 1 is "
                        "zero or missing",
                        "2 of the 4 gradients agree"));
  }
}

TEST_F(Parity, FindsAMeanOfMeansOverUnequalCounts) {
  batch_ = MlpBatch(at::kFloat, 25);
  EXPECT_THAT(Checking(Averaged),
              Reports("parity: in step 1 of 3, the ranks' mean loss differs"));
  EXPECT_PARITY(NewMlp, batch_, MlpLoss, [](Mlp& model, const Batch& batch) {
    const Batch own = OwnRows(batch);
    const at::Tensor loss = Backward(MlpLoss(model, own) * own[0].size(0) / 25);
    for (const at::Tensor& parameter : model->parameters())
      SumOverRanks(parameter.grad());
    return SumOverRanks(loss.detach());
  });
}

TEST_F(Parity, FindsClippingByTheNormOfAShard) {
  const auto clipping = [](bool global) {
    return [global](Mlp& model) {
      return [=, unit = Sharded(model, Group())](const Batch& batch) mutable {
        const Batch own = OwnRows(batch);
        const at::Tensor loss = Backward(at::mse_loss(unit(own[0]), own[1]));
        global ? ClipGradNorm(*unit, 0.01)
               : torch::nn::utils::clip_grad_norm_(unit->parameters(), 0.01);
        return loss;
      };
    };
  };
  const ParityOptions options = {
      .after_backward = [](torch::nn::Module& model) {
        torch::nn::utils::clip_grad_norm_(model.parameters(), 0.01);
      }};
  EXPECT_EQ(Checking(clipping(true), options), "");
  EXPECT_THAT(Checking(clipping(false), options),
              Reports("gradient of \"up.weight\""));
}

TEST_F(Parity, FindsABiasThatTensorParallelismAddsOnEveryRank) {
  EXPECT_THAT(Checking([](Mlp&) {
                return TensorParallel(at::kFloat, /*bias_on_every_rank=*/true);
              }),
              Reports("the ranks' mean loss differs"));
}

TEST_F(Parity, PassesAPipeline) {
  EXPECT_PARITY(NewMlp, batch_, MlpLoss, [](Mlp& whole) {
    const auto stage = std::make_shared<torch::nn::Module>();
    if (Rank() < 2)
      stage->register_module(Rank() == 0 ? "up" : "down",
                             Rank() == 0 ? whole->up : whole->down);
    const auto step = [whole](const Batch& batch) mutable {
      const at::Tensor nothing = at::zeros({24, 24}, Device());
      const at::Tensor hidden =
          Rank() == 0 ? whole->up(batch[0]).relu() : nothing;
      const at::Tensor received =
          SumOverRanks(hidden.detach().clone()).requires_grad_();
      const at::Tensor loss =
          Rank() == 1 ? Backward(at::mse_loss(whole->down(received), batch[1]))
                      : at::Tensor();
      const at::Tensor gradient =
          SumOverRanks(Rank() == 1 ? received.grad() : nothing);
      if (Rank() == 0) hidden.backward(gradient);
      return loss;
    };
    return Scheme{.step = step, .model = stage};
  });
}

TEST_F(Parity, ComparesAnUpdateOfYourOwn) {
  // The gradients are kept apart, and each parameter is stepped by hand.
  const auto by_hand = [](double rate) {
    return [rate](Mlp& model) {
      const auto gradients = std::make_shared<ModelState>();
      const auto step = [=](const Batch& batch) mutable {
        const at::Tensor loss = Averaged(model, batch);
        for (auto& item : model->named_parameters())
          (*gradients)[item.key()] = std::exchange(item->mutable_grad(), {});
        return loss;
      };
      const auto update = [=] {
        for (auto& item : model->named_parameters())
          item->detach().sub_(rate * gradients->at(item.key()));
      };
      return Scheme{.step = step, .update = update, .gradients = [=] {
                      return *gradients;
                    }};
    };
  };
  const ParityOptions options = {.optimizer = [](const auto& all) {
    return std::make_shared<torch::optim::SGD>(all, 0.1);
  }};
  EXPECT_EQ(Checking(by_hand(0.1), options), "");
  EXPECT_THAT(Checking(by_hand(0.1 * WorldSize()), options),
              Reports("the update of \"up.weight\"", "(factor W)",
                      "The loss and the gradients agree"));
  EXPECT_THAT(Checking(by_hand(0), options),
              Reports("the update of \"up.weight\"", "zero or missing"));
}

TEST_F(Parity, AllowsThePrecisionThatItIsToldOf) {
  const auto compressed = [](Mlp& model, const Batch& batch) {
    const at::Tensor loss = Backward(MlpLoss(model, OwnRows(batch)));
    for (const at::Tensor& each : model->parameters())
      each.grad().copy_(SumOverRanks(each.grad().to(at::kBFloat16)) /
                        WorldSize());
    return loss;
  };
  EXPECT_THAT(Checking(compressed),
              Reports("the gradient of", "rounding of float32"));
  EXPECT_EQ(Checking(compressed, {.precision = at::kBFloat16}), "");
}

TEST_F(Parity, RefusesAModelThatDoesNotCoverTheReference) {
  const auto changed = [](auto change) {
    return [change](Mlp&) {
      Scheme scheme = TensorParallel(at::kFloat);
      change(scheme);
      return scheme;
    };
  };
  EXPECT_THAT(
      Checking(changed([](Scheme& scheme) { scheme.part = nullptr; })),
      Reports("rank 0 has \"up.weight\" in the shape", "should have [24, 6]"));
  EXPECT_THAT(Checking(changed([](Scheme& scheme) {
                scheme.model->register_parameter("untied", at::ones({1}));
              })),
              Reports("\"untied\", which one process lacks"));
  EXPECT_THAT(Checking(changed([](Scheme& scheme) {
                scheme.model->unregister_module("down");
              })),
              Reports("no rank has the parameter \"down.weight\""));
  EXPECT_THAT(Checking(changed([](Scheme& scheme) {
                scheme.part = [part = scheme.part](const std::string& name,
                                                   const at::Tensor& whole) {
                  return name == "up.bias" ? whole.chunk(WorldSize())[0]
                                           : part(name, whole);
                };
              })),
              Reports("no rank has", "elements of \"up.bias\""));
  EXPECT_THAT(
      Checking([](Mlp& model) {
        if (Rank() == 1) model->up->bias.detach().add_(1e-4);
        return Scheme{.step = [](const Batch&) { return at::Tensor(); }};
      }),
      Reports("before step 1, the value of \"up.bias\" on rank 1"));
}

TEST_F(Parity, RefusesACheckThatWouldProveNothing) {
  EXPECT_THAT(
      FailureOf(
          [&] { EXPECT_PARITY(NewMlp, OwnRows(batch_), MlpLoss, Averaged); }),
      Reports("error: batch[0] differs", "the whole batch on every rank"));
  EXPECT_THAT(
      FailureOf([&] {
        EXPECT_PARITY([one = Mlp()] { return one; }, batch_, MlpLoss, Averaged);
      }),
      Reports("error: two models from the factory share \"up.weight\""));
  const auto flat = [](Mlp& model, const Batch& batch) {
    return 0 * MlpLoss(model, batch);
  };
  EXPECT_THAT(FailureOf([&] { EXPECT_PARITY(NewMlp, batch_, flat, Averaged); }),
              Reports("error: all gradients are zero"));
  EXPECT_THAT(Checking([](Mlp& model, const Batch& batch) {
                return (Averaged(model, batch), at::Tensor());
              }),
              Reports("error: the step returned a loss on no rank"));
  EXPECT_THAT([&] { Checking(Averaged, {.steps = 0}); }, Refuses("steps is 0"));
  batch_[1][0] = NAN;
  EXPECT_THAT(Checking(Averaged),
              Reports("error: in step 1, the loss is not finite"));
}

TEST_F(Parity, MentionsRandomNumbersAndKeepsTheRanksGeneratorsTogether) {
  const auto loss = [](Mlp& model, const Batch& batch) {
    return MlpLoss(model, {at::dropout(batch[0], 0.5, true), batch[1]});
  };
  EXPECT_THAT(FailureOf([&] {
                EXPECT_PARITY(NewMlp, batch_, loss,
                              [&](Mlp& model, const Batch& batch) {
                                return Backward(loss(model, OwnRows(batch)));
                              });
              }),
              Reports("draws random numbers"));
  EXPECT_REPLICATED(at::rand({2}, Device()));
  // On the whole batch, each rank draws what the reference does.
  EXPECT_PARITY(NewMlp, batch_, loss, [&](Mlp& model, const Batch& batch) {
    return Backward(loss(model, batch));
  });
}

TEST_F(Parity, MakesNoCallInTheGroup) {
  const uint64_t before = Collectives();
  EXPECT_EQ(Checking([](Mlp& model, const Batch& batch) {
              return Backward(MlpLoss(model, batch));
            }),
            "");
  EXPECT_EQ(Collectives(), before);
}

}  // namespace
}  // namespace lockstep
