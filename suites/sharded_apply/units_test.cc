// Units of all kinds of modules, and what they refuse.

#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "lockstep/parallel/ddp.h"
#include "lockstep/parallel/tie_weights.h"
#include "suites/models/sharding_checks.h"
#include "torch/torch.h"

namespace lockstep {
namespace {

namespace nn = torch::nn;
using ::testing::ElementsAre;

template <typename Holder>
Holder Placed(Holder layer) {
  layer->to(Device(), at::kDouble);
  return layer;
}

// Two layers side by side.
struct PairImpl : nn::Module {
  at::Tensor forward(const at::Tensor& input) { return b(a(input).tanh()); }
  nn::Linear a = register_module("a", Placed(nn::Linear(3, 3)));
  nn::Linear b = register_module("b", Placed(nn::Linear(3, 3)));
};
TORCH_MODULE(Pair);

Pair TiedPair() {
  Pair pair;
  TieWeights(*pair, pair->b->weight, pair->a->weight);
  return pair;
}

Batch Rows() { return {RankValues({12, 3}, at::kDouble, 0).sin()}; }

class Unit : public EachSharding {
 protected:
  template <typename Holder>
  static auto Wrap(const Holder& module) {
    return Sharded(module, Group(), Units().options);
  }

  // Trains a unit around make() as one process trains the module itself.
  // loss(module, call, input) runs it by call(function).
  template <typename Make, typename Loss>
  static void ExpectParity(Make make, Loss loss, const Batch& batch = Rows()) {
    using Model = decltype(make());
    const auto plain_loss = [&](Model& model, const Batch& rows) {
      return loss(
          model, [](const auto& compute) { return compute(); }, rows[0]);
    };
    const auto set_up = [&](Model& model) {
      return [&, unit = Wrap(model)](const Batch& rows) mutable {
        const at::Tensor result = Backward(loss(
            model, [&](const auto& compute) { return unit->Run(compute); },
            OwnRows(rows)[0]));
        EXPECT_TRUE(HoldsOnlyShards(*unit));
        return result;
      };
    };
    EXPECT_PARITY(make, batch, plain_loss, set_up, {.optimizer = Momentum});
  }
};
DIST_SUITE(Unit, ShardingTest::Worlds({1, 3, 4}));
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

  // Backward needs these weights, although it has nothing for them.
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
  batch[0].requires_grad_();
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
  EXPECT_THAT([&] { loss.backward({}, true, /*create_graph=*/true); },
              Refuses("create_graph"));
  // A term on the pieces adds to their gradients.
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
    const Batch batch = BatchFor(ModelKind::kNested, Float64());
    const Example plain =
        MakeExample(ModelKind::kNested, std::nullopt, Float64());
    const Example model =
        MakeTrainableExample(ModelKind::kNested, Units(), Float64());
    plain.loss(batch).backward();
    model.loss(OwnRows(batch)).backward();
    const double norm = ClipGradNorm(*model.root, 0.01, norm_type);
    EXPECT_NEAR(
        norm,
        nn::utils::clip_grad_norm_(plain.root->parameters(), 0.01, norm_type),
        1e-12);
    EXPECT_REPLICATED(norm);
    EXPECT_NEAR(ClipGradNorm(*model.root, 100, norm_type), 0.01, 1e-6);
    for (const Example* each : {&plain, &model})
      Momentum(each->root->parameters())->step();
    EXPECT_TRUE(SameState(*model.root, *plain.root, kRounding));
  }
}

class TwoRanks : public ShardingTest {};
DIST_SUITE(TwoRanks, ShardingTest::Worlds({2}));

TEST_F(TwoRanks, UnitsFreeTheirWholeAsTheirShardingSays) {
  for (const auto& [sharding, gathers] : {std::pair(Sharding::kFull, 2),
                                          {Sharding::kGradientsAndOptimizer, 1},
                                          {Sharding::kNone, 0}}) {
    Sharded unit(Pair(), Group(), {.sharding = sharding, .check_order = false});
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> whole;
    const auto bytes = [&] {
      return whole->expired() ? 0 : whole->lock()->nbytes();
    };
    const uint64_t before = Collectives();
    const at::Tensor output = unit->Run([&] {
      whole = unit->module().a->weight.storage().getWeakStorageImpl();
      return unit->module().forward(Rows()[0]);
    });
    EXPECT_EQ(bytes(), sharding == Sharding::kFull ? 0 : 24 * sizeof(double))
        << sharding;
    output.sum().backward();
    EXPECT_EQ(bytes(), sharding == Sharding::kNone ? 24 * sizeof(double) : 0)
        << sharding;
    EXPECT_EQ(Collectives() - before, gathers + 1) << sharding;
  }
}

TEST_F(TwoRanks, UnitsRefuseATieThatLeavesItsUnit) {
  Pair tied = TiedPair();
  EXPECT_THAT([&] { Sharded(tied->a, Group()); },
              Refuses("\"b.weight\" and \"a.weight\" are one weight"));
  EXPECT_THAT(tied->a->weight.sizes(), ElementsAre(3, 3));

  Pair late;
  const Sharded first(late->a, Group());
  EXPECT_THAT([&] { TieWeights(*late, late->b->weight, late->a->weight); },
              Refuses("\"b.weight\" or \"a.weight\""));
  late->b->weight = late->a->weight;
  EXPECT_THAT([&] { Sharded(late->b, Group()); },
              Refuses("\"weight\" and \"weight\" of unit"));

  const auto parent = std::make_shared<nn::Module>();
  parent->register_module("unit", first);
  parent->register_parameter("alias", late->a->weight);
  EXPECT_THAT([&] { Sharded(parent, Group()); },
              Refuses("\"alias\" and \"unit.weight\" are one weight"));

  Pair by_memory;
  by_memory->b->weight.set_data(by_memory->a->weight);
  EXPECT_THAT([&] { Sharded(by_memory, Group()); },
              Refuses("\"a.weight\" and \"b.weight\"", "untie"));
}

TEST_F(TwoRanks, UnitsMayBorrowAWeightOfAUnitAroundThem) {
  const auto loss = [](Pair& model, const Batch& rows) {
    return model(rows[0]).square().mean();
  };
  EXPECT_PARITY(TiedPair, Rows(), loss, [](Pair& model) {
    Sharded inner(model->b, Group());
    model->replace_module("b", inner);
    return [model, inner,
            outer = Sharded(model, Group())](const Batch& batch) mutable {
      const at::Tensor x = OwnRows(batch)[0];
      EXPECT_THAT([&] { inner(x); }, Refuses("\"b.weight\" and \"a.weight\""));
      return Backward(outer->Run([&] { return inner(model->a(x).tanh()); })
                          .square()
                          .mean());
    };
  });
}

TEST_F(TwoRanks, UnitsRefuseRanksThatDiffer) {
  EXPECT_THAT([] { Sharded(nn::Linear(2, 2 + Rank()), Group()); },
              Refuses("different models", "\"weight\""));
  EXPECT_THAT(
      [] {
        Sharded(Pair(), Group(),
                {.sharding = Rank() == 0 ? Sharding::kFull : Sharding::kNone});
      },
      Refuses("sharding full", "sharding none"));
  // Of one size, so that no backend would notice.
  std::vector<Sharded<Pair>> units = {Sharded(Pair(), Group()),
                                      Sharded(Pair(), Group())};
  EXPECT_THAT(
      [&] { units[Rank()](Rows()[0]); },
      Refuses("same order", "rank 0 at the forward of unit", "rank 1 at"));
  const at::Tensor outputs[] = {units[0](Rows()[0]), units[1](Rows()[0])};
  EXPECT_THAT([&] { outputs[Rank()].sum().backward(); },
              Refuses("same order", "the backward of unit"));
  for (const auto& unit : units) EXPECT_TRUE(HoldsOnlyShards(*unit));
}

TEST_F(TwoRanks, UnitsRefuseWhatWouldGoWrongUnnoticed) {
  Pair mixed;
  mixed->b->to(at::kFloat);
  EXPECT_THAT([&] { Sharded(mixed, Group()); },
              Refuses("\"a.weight\" is Double", "\"b.weight\" is Float"));
  EXPECT_THAT([] { Sharded(Pair(), nullptr); }, Refuses("group is null"));
  Sharded renormed(
      Placed(nn::Embedding(nn::EmbeddingOptions(4, 2).max_norm(0.1))), Group());
  EXPECT_THAT([&] { renormed(at::arange(2, Device())); },
              Refuses("changed \"weight\" in place"));

  Sharded unit(Pair(), Group());
  EXPECT_THAT([&] { Sharded(unit.ptr(), Group()); }, Refuses("a unit already"));
  EXPECT_THAT([&] { DistributedDataParallel(unit.ptr(), Group()); },
              Refuses("in a sharded unit"));
  EXPECT_THAT([&] { nn::Sequential(unit)->clone(); }, Refuses("clone()"));
  const at::Tensor stale = unit(Rows()[0]).sum();
  unit->module().b->weight.detach().add_(1);
  EXPECT_THAT([&] { stale.backward(); },
              Refuses("modified by an inplace operation"));
  unit->module().register_parameter("late", at::ones({1}));
  EXPECT_THAT([&] { unit(Rows()[0]); }, Refuses("\"late\" was added"));
}

TEST_F(TwoRanks, UnitsGoThroughTorchSaveOnlyWhileWhole) {
  Sharded unit(Pair(), Group());
  std::stringstream bytes;
  EXPECT_THAT([&] { torch::save(unit, bytes); }, Refuses("only a shard"));
  Pair plain;
  {
    const SummonFullParams summon(*unit);
    torch::save(unit, bytes = {});
  }
  torch::load(plain, bytes);
  EXPECT_TRUE(SameState(*unit, *plain));

  Sharded other(Pair(), Group());
  {
    const SummonFullParams summon(*other);
    torch::load(other, bytes);
  }
  EXPECT_TRUE(SameState(*other, *plain));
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

}  // namespace
}  // namespace lockstep
