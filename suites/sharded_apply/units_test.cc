// Units of all kinds of modules train as one process does.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "suites/sharded_apply/pair.h"
#include "torch/torch.h"

namespace lockstep {
namespace {

namespace nn = torch::nn;

class Unit : public EachSharding {
 protected:
  template <typename Holder>
  static auto Wrap(const Holder& module) {
    return Sharded(module, Group(), Units().options);
  }

  // Checks that a unit around make() trains as the plain module does in one
  // process. loss(module, call, input) must run the module inside
  // call(function).
  template <typename Make, typename Loss>
  static void ExpectParity(Make make, Loss loss, const Batch& batch = Rows()) {
    using Model = decltype(make());
    const auto plain_loss = [&](Model& model, const Batch& rows) {
      return loss(
          model, [](const auto& compute) { return compute(); }, rows[0]);
    };
    const auto set_up = [&](Model& model) {
      return [&, unit = Wrap(model)](const Batch& rows) mutable {
        at::Tensor result = Backward(loss(
            model, [&](const auto& compute) { return unit->Run(compute); },
            OwnRows(rows)[0]));
        EXPECT_TRUE(HoldsOnlyShards(*unit));
        return result;
      };
    };
    EXPECT_PARITY(make, batch, plain_loss, set_up, {.optimizer = Momentum});
  }
};
DIST_SUITE(Unit, ShardingTest::Worlds().SameSeed());
INSTANTIATE_TEST_SUITE_P(, Unit, EachSharding::All(),
                         testing::PrintToStringParamName());

constexpr auto kOnce = [](auto& model, auto call, const at::Tensor& x) {
  return call([&] { return model(x); }).square().mean();
};

TEST_P(Unit, MayBeSmallerThanTheWorld) {
  ExpectParity([] { return Placed(nn::PReLU()); }, kOnce);
}

TEST_P(Unit, MayHaveNoParameter) {
  Sharded unit = Wrap(nn::Tanh());
  const at::Tensor x = Rows()[0].requires_grad_();
  unit(x).sum().backward();
  EXPECT_THAT(x.grad(), TensorNear(1 - x.tanh().square()));
}

TEST_P(Unit, MayBeCalledTwice) {
  ExpectParity([] { return Pair(); },
               [](Pair& model, auto call, const at::Tensor& x) {
                 const at::Tensor once = call([&] { return model(x); });
                 return (call([&] { return model(once); }) *
                         call([&] { return model(2 * x); }))
                     .mean();
               });
}

TEST_P(Unit, SumsBothUsesOfATiedWeight) { ExpectParity(TiedPair, kOnce); }

TEST_P(Unit, LeavesFrozenParametersAlone) {
  const auto partly_frozen = [] {
    Pair pair;
    pair->b->weight.set_requires_grad(false);
    return pair;
  };
  ExpectParity(partly_frozen, kOnce);

  // The backward pass needs these weights, although it computes no gradient for
  // them.
  nn::Linear frozen = Placed(nn::Linear(3, 2));
  for (const at::Tensor& parameter : frozen->parameters())
    parameter.set_requires_grad(false);
  const at::Tensor expected = frozen->weight.sum(0).expand({12, 3});
  Sharded unit = Wrap(frozen);
  const at::Tensor x = Rows()[0];
  EXPECT_FALSE(unit(x).requires_grad());
  unit(x.requires_grad_()).sum().backward();
  EXPECT_THAT(x.grad(), TensorNear(expected));
  EXPECT_FALSE(frozen->weight.grad().defined());
  EXPECT_TRUE(HoldsOnlyShards(*unit));
}

TEST_P(Unit, GivesNoGradientToWhatNoRankUsed) {
  ExpectParity([] { return Pair(); },
               [](Pair& model, auto call, const at::Tensor& x) {
                 return call([&] { return model->a(x); }).square().mean();
               });
}

TEST_P(Unit, AveragesWhatOnlySomeRanksUsed) {
  // Only the first row goes through the layers, so most ranks use no parameter.
  Batch batch = Rows();
  batch[0][0][0] = 2;
  ExpectParity(
      [] { return Pair(); },
      [](Pair& model, auto call, const at::Tensor& x) {
        const auto route = [&] {
          return x[0][0].item<double>() == 2
                     ? at::cat({model(x.slice(0, 0, 1)), x.slice(0, 1)})
                     : x;
        };
        return call(route).square().mean();
      },
      batch);
}

TEST_P(Unit, AccumulatesGradients) {
  const auto loss = [](auto& model, const Batch& rows) {
    return model(rows[0]).square().mean();
  };
  EXPECT_PARITY([] { return Pair(); }, Rows(), loss,
                [&](Pair& model) {
                  return [&, unit = Wrap(model)](const Batch& batch) mutable {
                    at::Tensor total = at::zeros({}, Float64());
                    const at::Tensor own = OwnRows(batch)[0];
                    for (const at::Tensor& row : own.split(1))
                      total +=
                          Backward(loss(unit, {row}) / own.size(0)).detach();
                    return total;
                  };
                });
}

TEST_P(Unit, TakesAKeptGraphAndGrad) {
  Pair plain;
  Sharded unit = Wrap(Pair());
  SetState(*unit, GatherState(*plain));
  const at::Tensor x = Rows()[0].requires_grad_();
  const at::Tensor loss = unit(x).square().sum();
  EXPECT_THAT(
      torch::autograd::grad({loss}, {x}, {}, /*retain_graph=*/true)[0],
      TensorNear(torch::autograd::grad({plain(x).square().sum()}, {x})[0]));
  EXPECT_TRUE(HoldsOnlyShards(*unit));
  const at::Tensor piece = unit->module().b->bias;
  const at::Tensor gradient =
      torch::autograd::grad({loss}, {piece}, {}, /*retain_graph=*/true)[0];
  EXPECT_FALSE(piece.grad().defined());
  // The bias ends the unit, and all ranks have the same rows.
  const at::Tensor whole =
      torch::autograd::grad({plain(x).square().sum()}, {plain->b->bias})[0];
  EXPECT_THAT(gradient, TensorNear(Rank() == WorldSize() - 1 ||
                                           GetParam() == Sharding::kNone
                                       ? whole
                                       : whole.slice(0, 0, 0)));
  EXPECT_THAT([&] { loss.backward({}, true, /*create_graph=*/true); },
              Refuses("create_graph"));
  // A loss term that uses the shards directly adds to their gradients.
  (loss + piece.sum()).backward();
  EXPECT_THAT(piece.grad(), TensorNear(gradient + 1));
}

struct Parts {
  at::Tensor output;
  std::vector<at::Tensor> others;
  std::optional<at::Tensor> none;
};

TEST_P(Unit, ReturnsStructsViewsAndItsOwnWeights) {
  ExpectParity([] { return Pair(); },
               [](Pair& model, auto call, const at::Tensor& x) {
                 Parts parts = call([&] {
                   return Parts{model(x.unsqueeze(1)),
                                {model->a->weight, model->b->weight[1], x > 0}};
                 });
                 return parts.output.relu_().mean() +
                        parts.others[0].square().sum() + parts.others[1].sum();
               });
}

TEST_P(Unit, WrapsStockLayersOfEveryKind) {
  ExpectParity(
      [] { return Placed(nn::LSTM(nn::LSTMOptions(3, 2).batch_first(true))); },
      [](nn::LSTM& model, auto call, const at::Tensor& x) {
        const auto [output, state] =
            call([&] { return model(x.unsqueeze(1).expand({-1, 2, 3})); });
        return output.mean() + std::get<1>(state).square().mean();
      });
  ExpectParity([] { return Placed(nn::Embedding(nn::EmbeddingOptions(7, 2))); },
               kOnce, {at::arange(12, Device()) % 5});
  ExpectParity([] { return Placed(nn::Conv1d(3, 2, 1)); }, kOnce,
               {Rows()[0].unsqueeze(2)});
}

TEST_P(Unit, GoesIntoASequential) {
  const auto make = [](auto wrap) {
    return nn::Sequential(wrap(Pair()), nn::ReLU(nn::ReLUOptions(true)),
                          wrap(Placed(nn::Linear(3, 2))));
  };
  const auto loss = [](nn::Sequential& model, const Batch& rows) {
    return model->forward(rows[0]).square().mean();
  };
  EXPECT_PARITY([&] { return make(std::identity()); }, Rows(), loss,
                [&](nn::Sequential&) {
                  nn::Sequential model =
                      make([](const auto& layer) { return Wrap(layer); });
                  return Scheme{
                      .step =
                          [=](const Batch& batch) mutable {
                            return Backward(loss(model, OwnRows(batch)));
                          },
                      .model = model.ptr()};
                });
}

TEST_P(Unit, StartsFromRankZerosValuesAndKeepsItsBuffers) {
  nn::BatchNorm1d norm = Placed(nn::BatchNorm1d(3));
  norm->weight.detach().add_(Rank());
  norm->running_mean.add_(Rank());
  Sharded unit = Wrap(norm);
  EXPECT_TRUE(SameState(*unit, *Placed(nn::BatchNorm1d(3))));
  unit(RankValues({4, 3}, at::kDouble)).sum().backward();
  EXPECT_DISTINCT(norm->running_mean);
  unit->eval();
  const at::Tensor output = unit(Rows()[0]);
  EXPECT_REPLICATED(output);
}

TEST_P(Unit, EvaluatesWithoutGradMode) {
  Pair plain;
  Sharded unit = Wrap(Pair());
  SetState(*unit, GatherState(*plain));
  const at::Tensor x = Rows()[0];
  {
    const c10::InferenceMode inference;
    EXPECT_THAT(unit(x), TensorNear(plain(x)));
  }
  EXPECT_THAT([&] { unit(x.t()); }, Refuses("shapes cannot be multiplied"));
  EXPECT_TRUE(HoldsOnlyShards(*unit));
  unit(x).sum().backward();
  EXPECT_TRUE(unit->module().a->weight.grad().defined());
}

TEST_P(Unit, ClipsByTheNormOverAllShards) {
  for (const double norm_type : {1.0, 2.0, double{INFINITY}}) {
    const Batch batch = ExampleBatch(ExampleKind::kNested, Float64());
    const ExampleModel plain =
        MakeExample(ExampleKind::kNested, std::nullopt, Float64());
    const ExampleModel model =
        MakeTrainableExample(ExampleKind::kNested, Units(), Float64());
    plain.loss(batch).backward();
    model.loss(OwnRows(batch)).backward();
    const double norm = ClipGradNorm(*model.root, 0.01, norm_type);
    EXPECT_NEAR(
        norm,
        nn::utils::clip_grad_norm_(plain.root->parameters(), 0.01, norm_type),
        1e-12);
    EXPECT_REPLICATED(norm);
    EXPECT_NEAR(ClipGradNorm(*model.root, 100, norm_type), 0.01, 1e-6);
    for (const ExampleModel* each : {&plain, &model})
      Momentum(each->root->parameters())->step();
    EXPECT_TRUE(SameState(*model.root, *plain.root, kRounding));
  }
}

class Subgroups : public ShardingTest {};

DIST_TEST_F(Subgroups, TrainApartFromEachOther, ShardingTest::Worlds({4})) {
  const auto even = NewGroup({0, 2});
  const auto odd = NewGroup({1, 3});
  const auto group = even ? even : odd;
  const auto loss = [](auto& model, const Batch& rows) {
    return model(rows[0]).square().mean();
  };
  const auto set_up = [&](Pair& model) {
    return [&, unit = Sharded(model, group)](const Batch& batch) mutable {
      EXPECT_EQ(unit->module().a->weight.storage().nbytes(),
                12 * sizeof(double));
      return Backward(loss(unit, OwnRows(batch, group)));
    };
  };
  EXPECT_PARITY([] { return Pair(); }, {Rows()[0] * (1 + Rank() % 2)}, loss,
                set_up, {.steps = 2 + Rank() % 2, .ranks = group});
}

// docs/sharding.md has these figures.
TEST_P(Unit, SendsWhatTheManualSays) {
  const int64_t whole = int64_t{8} * 12 * 11;
  const auto order = IsCall("all_gather_single", 8 * WorldSize());
  const auto gather = IsCall("all_gather_single", whole);
  const auto average =
      IsCall(testing::AnyOf("reduce_scatter_single", "allreduce"),
             testing::AllOf(testing::Ge(whole),
                            testing::Le(whole + int64_t{16} * WorldSize())));
  const Sharding sharding = Units().options.sharding;
  for (const bool check_order : {true, false}) {
    Sharded unit(Placed(nn::Linear(10, 12)), Group(),
                 {.sharding = sharding, .check_order = check_order});
    std::vector<testing::Matcher<LoggedCall>> expected;
    const auto expect = [&](bool is_made,
                            const testing::Matcher<LoggedCall>& call) {
      if (is_made && check_order && WorldSize() > 1)
        expected.emplace_back(order);
      if (is_made) expected.push_back(call);
    };
    expect(sharding != Sharding::kNone, gather);
    expect(sharding == Sharding::kFull, gather);
    expect(true, average);
    const CallLog log;
    unit(at::ones({2, 10}, Float64())).sum().backward();
    EXPECT_THAT(log.calls(), testing::ElementsAreArray(expected));
  }
}

}  // namespace
}  // namespace lockstep
