// In every dtype and without tuning, the parity check passes each correct
// scheme and fails a faulty version of it.

#include "suites/parity/schemes.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/expect/internal/failure_of.h"
#include "lockstep/parallel/gather.h"
#include "torch/nn/utils/clip_grad.h"

namespace lockstep {
namespace {

using internal::FailureOf;
using internal::Reports;

void AverageGradients(Mlp& model) {
  for (const at::Tensor& each : model->parameters())
    SumOverRanks(each.grad()).div_(WorldSize());
}

class Schemes : public testing::TestWithParam<at::ScalarType> {
 protected:
  static Mlp Make() { return Mlp(GetParam()); }

  template <typename Distributed, typename Loss = decltype(&MlpLoss)>
  std::string Checking(Distributed distributed,
                       const ParityOptions& options = {}, Loss loss = MlpLoss) {
    return FailureOf(
        [&] { EXPECT_PARITY(Make, batch_, loss, distributed, options); });
  }

  const Batch batch_ = MlpBatch(GetParam());
};
DIST_SUITE(Schemes, ShardingTest::Worlds({2, 3, 4}));
INSTANTIATE_TEST_SUITE_P(, Schemes,
                         testing::Values(at::kDouble, at::kFloat, at::kHalf,
                                         at::kBFloat16),
                         testing::PrintToStringParamName());

TEST_P(Schemes, DataParallelism) {
  EXPECT_EQ(Checking(Averaged,
                     {.steps = 5,
                      .optimizer = GetParam() == at::kHalf ? Momentum : Adam}),
            "");

  const std::string w = std::to_string(WorldSize());
  const auto scaled = [](double scale) {
    return [scale](Mlp& model, const Batch& batch) {
      return DataParallel(model, batch, scale);
    };
  };
  EXPECT_THAT(
      Checking(scaled(1)),
      Reports(
          "parity: in step 1 of 3, the gradient of \"up.weight\" on ranks 0",
          "is " + w + " times that of one process (factor W)\n",
          "The loss agrees.", ": 4 of 4."));
  EXPECT_THAT(Checking(scaled(1.0 / WorldSize() / WorldSize())),
              Reports("\"up.weight\"",
                      "is 1/" + w + " of that of one process (factor 1/W)\n"));
  EXPECT_THAT(
      Checking([](Mlp& model, const Batch& batch) {
        return Backward(MlpLoss(model, OwnRows(batch)));
      }),
      Reports("gradient of \"up.weight\"", "also differ from each other"));
}

TEST_P(Schemes, TensorParallelism) {
  const auto split = [](bool bias_on_every_rank) {
    return [=](Mlp&) { return TensorParallel(GetParam(), bias_on_every_rank); };
  };
  EXPECT_EQ(Checking(split(false),
                     {.steps = 5,
                      .optimizer = GetParam() == at::kHalf ? Momentum : Adam}),
            "");
  EXPECT_THAT(Checking(split(true)), Reports("parity: in step 1"));
}

TEST_P(Schemes, ASumOfSignsThatCancel) {
  // Half of the targets lie far above, and half far below.
  const at::Tensor signs =
      (at::randperm(24) % 2 * 2 - 1).unsqueeze(1).expand({24, 3});
  batch_[1].copy_(signs * 9);
  const auto loss = [](Mlp& model, const Batch& batch) {
    return at::l1_loss(model(batch[0]), batch[1]);
  };
  const auto step = [&](Mlp& model, const Batch& batch) {
    const at::Tensor own = Backward(loss(model, OwnRows(batch)));
    AverageGradients(model);
    return own;
  };
  EXPECT_EQ(Checking(step, {}, loss), "");
}

TEST_P(Schemes, AGradientFarSmallerThanTheOthers) {
  // The first layer of a deep model has such a gradient. A smaller factor would
  // underflow in float16.
  const double damping = GetParam() == at::kHalf ? 0x1p-7 : 0x1p-24;
  const auto loss = [&](Mlp& model, const Batch& batch) {
    const at::Tensor hidden = model->up(batch[0]).relu();
    return at::mse_loss(
        model->down(hidden.detach() + (hidden - hidden.detach()) * damping),
        batch[1]);
  };
  const auto check = [&](const auto& corrupt) {
    const auto step = [&](Mlp& model, const Batch& batch) {
      at::Tensor own = Backward(loss(model, OwnRows(batch)));
      const at::Tensor local = model->up->bias.grad().clone();
      AverageGradients(model);
      corrupt(model->up->bias.grad(), local);
      return own;
    };
    return Checking(step, {}, loss);
  };
  using Gradient = const at::Tensor&;
  EXPECT_EQ(check([](Gradient, Gradient) {}), "");
  EXPECT_THAT(check([](Gradient mean, Gradient local) { mean.copy_(local); }),
              Reports("\"up.bias\"", "differ from each other"));
  EXPECT_THAT(check([](Gradient mean, Gradient) { mean.zero_(); }),
              Reports("\"up.bias\"", "zero or missing"));
  EXPECT_THAT(check([](Gradient mean, Gradient) { mean.mul_(WorldSize()); }),
              Reports("\"up.bias\"", "(factor W)"));
}

TEST_P(Schemes, Accumulation) {
  const auto in_halves = [](bool loses_the_first) {
    return [=](Mlp& model, const Batch& batch) {
      const Batch own = OwnRows(batch);
      at::Tensor loss = at::zeros({}, Device());
      for (const int half : {0, 1}) {
        if (loses_the_first) model->zero_grad();
        loss += Backward(MlpLoss(model, {own[0].chunk(2)[half],
                                         own[1].chunk(2)[half]}) /
                         2)
                    .detach();
      }
      AverageGradients(model);
      return loss;
    };
  };
  EXPECT_EQ(Checking(in_halves(false)), "");
  EXPECT_THAT(Checking(in_halves(true)), Reports("gradient of \"up.weight\""));
}

TEST_P(Schemes, AContrastiveLossOverGatheredRows) {
  const auto contrast = [](const at::Tensor& own, const at::Tensor& all) {
    return own.mm(all.t()).logsumexp(1).mean();
  };
  const auto loss = [&](Mlp& model, const Batch& batch) {
    const at::Tensor all = model(batch[0]);
    return contrast(all, all);
  };
  const auto gathering = [&](Backprop backprop) {
    return [=](Mlp& model, const Batch& batch) {
      const at::Tensor own = model(OwnRows(batch)[0]);
      const at::Tensor result =
          Backward(contrast(own, GatherAndConcat(own, backprop, Group())));
      AverageGradients(model);
      return result;
    };
  };
  EXPECT_EQ(Checking(gathering(Backprop::kGlobal), {}, loss), "");
  EXPECT_THAT(Checking(gathering(Backprop::kLocal), {}, loss),
              Reports("the gradient of", "The loss agrees"));
}

TEST_P(Schemes, ClippingOfShards) {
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

// Each rank has a padded slice of each gradient, steps float32 master weights
// for it with Adam, and gathers the result.
Scheme Zero2(Mlp model, bool forgets_a_layer) {
  const auto slice = [](const at::Tensor& whole, int padding) {
    const int64_t size = (whole.numel() + WorldSize() - 1) / WorldSize();
    return at::constant_pad_nd(whole.flatten(),
                               {0, size * WorldSize() - whole.numel()}, padding)
        .narrow(0, Rank() * size, size);
  };
  const auto masters = std::make_shared<ModelState>();
  std::vector<at::Tensor> all;
  for (const auto& item : model->named_parameters()) {
    all.push_back(
        (*masters)[item.key()] =
            slice(item->detach(), 0)
                .to(at::promote_types(item->scalar_type(), at::kFloat), false,
                    true));
  }
  const auto gradients = [=] {
    ModelState slices;
    for (const auto& item : model->named_parameters())
      slices[item.key()] = slice(item->grad(), 0);
    return slices;
  };
  const auto update = [=, optimizer = Adam(all)]() mutable {
    for (const auto& [name, gradient] : gradients())
      masters->at(name).mutable_grad() = gradient.to(all[0].dtype());
    optimizer->step();
    for (const auto& item : model->named_parameters()) {
      const at::Tensor whole =
          GatherAndConcat(masters->at(item.key()), Backprop::kNone, Group());
      if (forgets_a_layer && item.key() == "down.bias") continue;
      item->detach().view({-1}).copy_(whole.narrow(0, 0, item->numel()));
    }
    model->zero_grad();
  };
  return {
      .step =
          [=](const Batch& batch) mutable { return Averaged(model, batch); },
      .update = update,
      .gradients = gradients,
      .gradient_part =
          [=](const std::string&, const at::Tensor& whole) {
            return slice(whole, -1);
          }};
}

TEST_P(Schemes, ShardedMasterWeights) {
  // At this value, a step of Adam is little more than the last bit of a
  // bfloat16.
  const auto make = [] {
    Mlp model = Make();
    model->down->bias.detach().fill_(1.02);
    return model;
  };
  const auto check = [&](bool forgets_a_layer) {
    return FailureOf([&] {
      EXPECT_PARITY(make, batch_, MlpLoss,
                    [=](Mlp& model) { return Zero2(model, forgets_a_layer); },
                    {.steps = 5, .optimizer = Adam});
    });
  };
  EXPECT_EQ(check(false), "");
  EXPECT_THAT(check(true),
              Reports("the update of \"down.bias\"", "zero or missing"));
}

}  // namespace
}  // namespace lockstep
