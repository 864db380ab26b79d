// What units keep, send and refuse.

#include <memory>
#include <optional>
#include <sstream>
#include <vector>

#include "lockstep/parallel/ddp.h"
#include "lockstep/parallel/sharded_checkpoint.h"
#include "suites/sharded_apply/pair.h"
#include "torch/torch.h"

namespace lockstep {
namespace {

namespace nn = torch::nn;
using ::testing::ElementsAre;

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
  // The units have the same size, so that no backend would notice the mix-up.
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

TEST_F(TwoRanks, UnitsRefuseAWriteThroughDataThatWouldBeLost) {
  if (!Device().is_cpu()) GTEST_SKIP() << "a GPU's memory has no checksum";
  const auto clip = [](auto& unit) {
    return unit->Run([&] {
      unit->module().b->weight.data().clamp_(0, 0);
      return unit->module().forward(Rows()[0]);
    });
  };
  Sharded cut(Pair(), Group());
  EXPECT_THAT([&] { clip(cut); }, Refuses("changed \"b.weight\" in place"));
  Sharded whole(Pair(), Group(), {.sharding = Sharding::kNone});
  clip(whole);
  EXPECT_FALSE(whole->module().b->weight.any().item<bool>());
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

TEST_F(TwoRanks, ALayerThatOnlyBorrowsItsWeightGetsItWhole) {
  Pair pair;
  pair->b = pair->replace_module(
      "b", Placed(nn::Linear(nn::LinearOptions(3, 3).bias(false))));
  TieWeights(*pair, pair->b->weight, pair->a->weight);
  const Sharded unit(pair, Group());
  Apply(*pair->b, [](nn::Module& layer) {
    nn::init::eye_(layer.as<nn::Linear>()->weight);
  });
  EXPECT_THAT(GatherState(*unit).at("a.weight"),
              TensorEq(at::eye(3, at::kDouble)));
}

TEST_F(TwoRanks, AParameterThatIsAViewLetsGoOfItsBase) {
  const auto module = std::make_shared<nn::Module>();
  const at::Tensor weight = module->register_parameter(
      "weight", at::arange(6, Float64()).view({2, 3}).t());
  const auto base = weight.storage().getWeakStorageImpl();
  Sharded unit(module, Group());
  EXPECT_TRUE(base.expired());
  unit->Run([&] { return weight[2][0].square(); }).backward();
  const SummonFullParams summon(*unit, {.with_grads = true});
  EXPECT_THAT(
      weight.grad(),
      TensorEq(torch::tensor({{0, 0}, {0, 0}, {4, 0}}).to(at::kDouble)));
}

TEST_F(TwoRanks, BuffersMayStayTheRanksOwn) {
  nn::BatchNorm1d norm = Placed(nn::BatchNorm1d(3));
  Sharded unit(norm, Group(), {.broadcast_buffers = false});
  unit(RankValues({4, 3}, at::kDouble));
  unit->eval();
  EXPECT_DISTINCT(unit(Rows()[0]));
}

TEST_F(TwoRanks, ABackwardMustFitItsForward) {
  Sharded unit(Pair(), Group());
  const at::Tensor output = unit(Rows()[0]);
  output.backward(at::ones_like(output));
  EXPECT_THAT([&] { output.backward(at::ones_like(output)); },
              Refuses("second backward"));

  at::Tensor kept;
  unit->Run([&] { return (kept = unit->module().a->bias + 1) * 2; });
  EXPECT_THAT([&] { kept.sum().backward(); },
              Refuses("other than through the results"));
  const auto swap = [&] {
    unit->module().a->bias.set_data(at::zeros({3}, Float64()));
    return 0;
  };
  EXPECT_THAT([&] { unit->Run(swap); }, Refuses("changed \"a.bias\" in place"));

  const at::Tensor loss = unit(Rows()[0]).sum();
  unit->to(at::kFloat);
  EXPECT_THAT([&] { loss.backward(); }, Refuses("moved or converted"));
  EXPECT_TRUE(HoldsOnlyShards(*unit));
}

TEST_F(TwoRanks, PiecesNeverPassForAWhole) {
  Pair pair;
  {
    const Sharded unit(pair->a, Group());
    EXPECT_THAT([&] { Sharded(pair, Group()); },
                Refuses("\"a.weight\" is in unit", "in place of the module"));
    const Sharded other(pair->b, NewGroup({0, 1}));
    EXPECT_THAT([&] { SaveFullCheckpoint(*pair, SharedDir() / "model"); },
                Refuses("different groups"));
  }
  EXPECT_THAT([&] { SaveFullCheckpoint(*pair, SharedDir() / "model"); },
              Refuses("the unit that cut them is gone"));
}

}  // namespace
}  // namespace lockstep
