// Apply and SummonFullParams on the two models.

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "suites/models/sharding_checks.h"

namespace lockstep {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::Throws;
using ::torch::nn::Module;

constexpr char kWrongState[] = "expected to be in states";

void FillLinear(Module& module) {
  if (auto* linear = module.as<torch::nn::Linear>()) {
    const at::NoGradGuard no_grad;
    linear->weight.fill_(1);
    linear->bias.fill_(1);
  }
}

// The new values depend on the shape, the position and the old values, so a
// mistake in any of them shows.
void Scramble(Module& module) {
  const at::NoGradGuard no_grad;
  for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
    parameter.copy_(
        parameter.flip(0) +
        at::arange(parameter.numel(), parameter.options()).view_as(parameter));
  }
}

// For each linear layer, whether it is all ones.
std::vector<bool> LinearsOfOnes(Module& root) {
  const SummonFullParams summon(root);
  std::vector<bool> ones;
  root.apply(Module::ModuleApplyFunction([&](Module& module) {
    if (const auto* linear = module.as<torch::nn::Linear>()) {
      EXPECT_THAT(linear->weight.sizes(),
                  ElementsAre(linear->options.out_features(),
                              linear->options.in_features()));
      ones.push_back(linear->weight.eq(1).all().item<bool>() &&
                     linear->bias.eq(1).all().item<bool>());
    }
  }));
  return ones;
}

class BothModels : public ShardingTest,
                   public testing::WithParamInterface<ExampleKind> {
 protected:
  void ExpectUsable() {
    EXPECT_TRUE(HoldsOnlyShards(model_));
    EXPECT_TRUE(SameState(model_, plain_));
    EXPECT_THAT(Backward(sharded_.loss(batch_)),
                TensorNear(unsharded_.loss(batch_)));
  }

  const Batch batch_ = ExampleBatch(GetParam());
  const ExampleModel sharded_ = MakeExample(GetParam(), Units());
  const ExampleModel unsharded_ = MakeExample(GetParam(), std::nullopt);
  Module& model_ = *sharded_.root;
  Module& plain_ = *unsharded_.root;
};
INSTANTIATE_TEST_SUITE_P(, BothModels,
                         testing::Values(ExampleKind::kNested,
                                         ExampleKind::kTransformer),
                         testing::PrintToStringParamName());

DIST_TEST_P(BothModels, ApplyFillsEveryLinearLayer, ShardingTest::Worlds()) {
  EXPECT_THAT(LinearsOfOnes(model_),
              testing::AllOf(Not(IsEmpty()), Each(false)));
  Apply(model_, FillLinear);
  EXPECT_THAT(LinearsOfOnes(model_), Each(true));
}

DIST_TEST_P(BothModels, ApplyWorksInSpawnedRanks,
            ShardingTest::SpawnedWorld(2)) {
  Apply(model_, Scramble);
  plain_.apply(Scramble);
  EXPECT_TRUE(SameState(model_, plain_));
}

DIST_TEST_P(BothModels, NothingMayBeginWithinASummon, ShardingTest::Worlds()) {
  const at::Tensor loss = sharded_.loss(batch_);
  {
    const SummonFullParams summon(model_);
    const uint64_t before = Collectives();
    EXPECT_THAT([&] { Apply(model_, FillLinear); },
                Refuses("Apply: unit", kWrongState, "summoned"));
    EXPECT_THAT([&] { const SummonFullParams again(model_); },
                Refuses(kWrongState));
    EXPECT_THAT([&] { sharded_.loss(batch_); },
                Refuses("forward()", kWrongState));
    EXPECT_THAT([&] { loss.backward(); }, Refuses("backward()", kWrongState));
    EXPECT_THAT([&] { ClipGradNorm(model_, 1); }, Refuses(kWrongState));
    EXPECT_EQ(Collectives(), before);
  }
  ExpectUsable();
}

DIST_TEST_P(BothModels, NoSummonWithinABackward, ShardingTest::Worlds()) {
  // A hook on the loss runs before all units, and a hook on a parameter runs
  // between them.
  for (const bool of_loss : {true, false}) {
    const at::Tensor loss = sharded_.loss(batch_);
    const at::Tensor hooked = of_loss ? loss : model_.parameters()[2];
    const unsigned hook = hooked.register_hook(
        [&](const at::Tensor&) { const SummonFullParams summon(model_); });
    EXPECT_THAT([&] { loss.backward(); },
                Refuses(kWrongState, "state backward"));
    hooked.remove_hook(hook);
    ExpectUsable();
  }
}

class Nested : public ShardingTest {
 protected:
  NestedModel model_ = Placed(Units());
  NestedModel plain_ = Placed(std::nullopt);

  void SetUp() override { SetState(*model_, GatherState(*plain_)); }
  static NestedModel Placed(const std::optional<UnitRecipe>& recipe) {
    return NestedModel(recipe, Device());
  }

  // Returns a mark for each of the three units: "#" if it is gathered and "-"
  // if not. The order is from the outside in, and from first to last.
  std::string Gathered() {
    std::string marks;
    for (const at::Tensor& weight :
         {model_->block->outer->weight, model_->block->inner->weight,
          model_->narrow->weight}) {
      marks += weight.dim() == 2 ? "#" : "-";
    }
    return marks;
  }

  at::Tensor& Weight() { return model_->block->inner->weight; }
  at::Tensor& PlainWeight() { return plain_->block->inner->weight; }
};
DIST_SUITE(Nested, ShardingTest::Worlds().SameSeed());

TEST_F(Nested, NoSummonWithinAForward) {
  Sharded root(model_, Group());
  for (Module* target :
       std::vector<Module*>{root.get(), model_->block.operator->()}) {
    EXPECT_THAT(
        [&] { root->Run([&] { return (Apply(*target, FillLinear), 0); }); },
        Refuses(kWrongState, "state forward"));
    EXPECT_THAT(
        [&] {
          root->Run([&] {
            const SummonFullParams summon(*target);
            return 0;
          });
        },
        Refuses(kWrongState, "state forward"));
  }
  EXPECT_THAT([&] { Apply(*root, [&](Module&) { Apply(*root, FillLinear); }); },
              Refuses(kWrongState));
  EXPECT_TRUE(HoldsOnlyShards(*root));
  const at::Tensor input = ExampleBatch(ExampleKind::kNested)[0];
  EXPECT_THAT(root(input), TensorNear(plain_(input)));
}

DIST_TEST_P(BothModels, ApplyEqualsApplyOnThePlainModel,
            ShardingTest::Worlds()) {
  std::vector<std::string> visits[2];
  Apply(model_, [&](const std::string& name, Module& module) {
    visits[0].push_back(name + module.name());
    Scramble(module);
  });
  plain_.apply(Module::NamedModuleApplyFunction(
      [&](const std::string& name, Module& module) {
        visits[1].push_back(name + module.name());
        Scramble(module);
      }));
  EXPECT_EQ(visits[0], visits[1]);
  EXPECT_TRUE(SameState(model_, plain_));
  EXPECT_FALSE(SameState(model_, *MakeExample(GetParam(), std::nullopt).root));
}

DIST_TEST_P(BothModels, AnApplyThatDoesNothingChangesNoBit,
            ShardingTest::Worlds()) {
  std::vector<at::Tensor> before;
  for (const at::Tensor& piece : model_.parameters()) {
    // Any bits at all: NaNs with payloads, subnormal numbers, both zeros.
    const at::Tensor bits = piece.detach().view(at::kInt);
    bits.copy_(at::randint(INT32_MIN, INT32_MAX, bits.sizes(), at::kInt)
                   .bitwise_or(Rank() % 2 == 0 ? 0x7f800000 : 0));
    before.push_back(bits.clone());
  }
  Apply(model_, [](Module&) {});
  for (size_t i = 0; i < before.size(); ++i) {
    EXPECT_THAT(model_.parameters()[i].detach().view(at::kInt),
                TensorEq(before[i]))
        << i;
  }
}

class Transformer : public ShardingTest {};

DIST_TEST_F(Transformer, ATieSurvivesApply, ShardingTest::Worlds()) {
  Sharded root(TransformerModel(Units(), Device()), Group());
  TransformerModelImpl& model = root->module();
  Apply(*root, FillLinear);
  const SummonFullParams summon(*root);
  EXPECT_EQ(model.projection->weight.data_ptr(),
            model.embedding->weight.data_ptr());
  EXPECT_THAT(model.embedding->weight, TensorEq(at::ones({23, 16})));
  EXPECT_THAT(model.ranking, TensorEq(at::arange(23).flip(0)));
}

TEST_F(Nested, ApplyGathersOnlyTheUnitsOnItsPath) {
  std::vector<std::string> seen;
  Apply(*model_, [&](const std::string& name, Module&) {
    seen.push_back(name + " " + Gathered());
  });
  EXPECT_THAT(seen,
              ElementsAre(" ---", "first ---", "block #--", "block.inner ##-",
                          "block.outer #--", "narrow --#", "last ---"));
}

TEST_F(Nested, ApplyTakesAnyRoot) {
  Apply(*model_->block->outer, Scramble);  // Within a unit.
  Apply(*model_->first, Scramble);         // Outside all.
  Scramble(*plain_->block->outer);
  Scramble(*plain_->first);
  EXPECT_TRUE(SameState(*model_, *plain_));
}

TEST_F(Nested, LibTorchsApplySeesOnlyPieces) {
  int64_t elements = 0;
  model_->apply(Module::ModuleApplyFunction([&](Module& module) {
    if (&module == model_->narrow.operator->())
      elements =
          module.parameters()[0].numel() + module.parameters()[1].numel();
  }));
  EXPECT_LE(elements, (68 + WorldSize() - 1) / WorldSize());
  EXPECT_GT(elements, 0);
}

TEST_F(Nested, ASummonRecursesUnlessToldNotTo) {
  {
    const SummonFullParams summon(*model_);
    EXPECT_EQ(Gathered(), "###");
    EXPECT_THAT(Weight(), TensorEq(PlainWeight()));
    EXPECT_REPLICATED(model_);
  }
  EXPECT_EQ(Gathered(), "---");
  const SummonFullParams summon(*model_, {.recurse = false});
  EXPECT_EQ(Gathered(), "#-#");
}

TEST_F(Nested, ASummonWritesBackUnlessToldNotTo) {
  for (const bool writeback : {false, true}) {
    {
      const SummonFullParams summon(*model_, {.writeback = writeback});
      Weight().detach().t().add_(at::arange(16, Device()));
    }
    if (writeback) PlainWeight().detach().t().add_(at::arange(16, Device()));
    EXPECT_TRUE(SameState(*model_, *plain_)) << writeback;
  }
}

TEST_F(Nested, ASummonMayBeForRankZeroOnly) {
  EXPECT_THAT(
      [&] { const SummonFullParams summon(*model_, {.rank0_only = true}); },
      Refuses("writeback cannot go with rank0_only"));
  const SummonFullParams summon(*model_,
                                {.writeback = false, .rank0_only = true});
  EXPECT_EQ(Gathered(), Rank() == 0 ? "###" : "---");
  if (Rank() == 0) {
    EXPECT_THAT(Weight(), TensorEq(PlainWeight()));
  }
}

TEST_F(Nested, ASummonMayLieOnTheCpu) {
  {
    const SummonFullParams summon(*model_, {.offload_to_cpu = true});
    EXPECT_TRUE(Weight().is_cpu());
    Weight().detach().neg_();
  }
  PlainWeight().detach().neg_();
  EXPECT_EQ(Weight().device(), Device());
  EXPECT_TRUE(SameState(*model_, *plain_));
}

TEST_F(Nested, ASummonMayBringTheGradients) {
  const at::Tensor input = ExampleBatch(ExampleKind::kNested)[0];
  model_->narrow->bias.set_requires_grad(false);
  model_(OwnRows({input})[0]).square().mean().backward();
  plain_(input).square().mean().backward();
  const at::Tensor piece = Weight().grad().clone();
  for (const bool writeback : {false, true}) {
    {
      const SummonFullParams summon(
          *model_, {.writeback = writeback, .with_grads = true});
      EXPECT_THAT(Weight().grad(), TensorNear(PlainWeight().grad()));
      EXPECT_FALSE(model_->narrow->bias.grad().defined());
      Weight().grad().mul_(2);
    }
    EXPECT_THAT(Weight().grad(), TensorEq(writeback ? 2 * piece : piece));
  }
}

TEST_F(Nested, AnExceptionEndsASummonWithoutACollective) {
  uint64_t before = 0;
  const auto throw_within = [&] {
    const SummonFullParams summon(*model_);
    before = Collectives();
    // The peers stay in their summons until this rank has left its own.
    if (Rank() != 0) return Sync();
    Weight().detach().zero_();
    throw std::runtime_error("on purpose");
  };
  if (Rank() == 0) {
    EXPECT_THAT(throw_within, Throws<std::runtime_error>());
    Sync();
  } else {
    throw_within();
  }
  EXPECT_EQ(Collectives(), before);
  EXPECT_TRUE(HoldsOnlyShards(*model_));
  EXPECT_TRUE(SameState(*model_, *plain_));
}

TEST_F(Nested, ASummonRefusesANewShapeAndKeepsWhatWasThere) {
  const auto reshape = [&] {
    const SummonFullParams summon(*model_);
    model_->narrow->weight.detach().zero_();
    Weight().set_data(Weight().detach().t());
  };
  EXPECT_THAT(reshape, Refuses("\"inner.weight\"", "shape [16, 4]"));
  EXPECT_TRUE(SameState(*model_, *plain_));
}

TEST_F(Nested, WhatWasTakenInASummonOutlivesIt) {
  at::Tensor view;
  {
    const SummonFullParams summon(*model_);
    // This view has an autograd history, of the whole weight.
    view = Weight().t();
  }
  model_(ExampleBatch(ExampleKind::kNested)[0]).sum().backward();
  EXPECT_EQ(Weight().grad().sizes(), Weight().sizes());
  EXPECT_THAT(view, TensorEq(PlainWeight().t()));
}

TEST_F(Nested, ARankHoldsOnlyItsShard) {
  const auto optimizer = Adam(model_->parameters());
  const auto shard_sizes = [&] {
    std::vector<size_t> sizes;
    for (const at::Tensor& piece :
         {Weight(), model_->block->outer->bias, model_->narrow->weight}) {
      sizes.push_back(piece.storage().nbytes() / sizeof(float));
    }
    return sizes;
  };
  const std::vector<std::vector<size_t>> by_world = {
      {80, 272, 68}, {40, 136, 34}, {27, 91, 23}, {20, 68, 17}};
  EXPECT_EQ(shard_sizes(), by_world[WorldSize() - 1]);
  const at::Tensor loss = model_(ExampleBatch(ExampleKind::kNested)[0]).sum();
  EXPECT_EQ(Gathered(), "---");
  loss.backward();
  optimizer->step();
  EXPECT_EQ(shard_sizes(), by_world[WorldSize() - 1]);
  // The gradient's storage also has one flag for each parameter.
  EXPECT_LE(Weight().grad().storage().nbytes() / sizeof(float),
            by_world[WorldSize() - 1][0] + 2);
  EXPECT_TRUE(HoldsOnlyShards(*model_));
}

DIST_TEST_P(BothModels, MayMoveBeforeOrAfterItIsWrapped,
            ShardingTest::Worlds()) {
  const ExampleModel before = MakeExample(GetParam(), Units(), Float64());
  const ExampleModel after = MakeExample(GetParam(), Units(), at::kCPU);
  // Without a GPU, only the change of dtype makes the parameters move.
  after.root->to(Device(), at::kDouble);
  for (const at::Tensor& piece : after.root->parameters())
    EXPECT_EQ(piece.device(), Device());
  EXPECT_TRUE(HoldsOnlyShards(*after.root));
  const Batch rows = OwnRows(ExampleBatch(GetParam(), Float64()));
  EXPECT_THAT(Backward(after.loss(rows)),
              TensorNear(Backward(before.loss(rows)), kRounding));
  for (size_t i = 0; i < before.root->parameters().size(); ++i) {
    EXPECT_THAT(after.root->parameters()[i].grad(),
                TensorNear(before.root->parameters()[i].grad(), kRounding));
  }
}

}  // namespace
}  // namespace lockstep
