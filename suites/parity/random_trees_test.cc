// Random trees of modules, units and ties train as one process trains them.

#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/parallel/sharded_checkpoint.h"
#include "lockstep/parallel/tie_weights.h"
#include "suites/models/sharding_checks.h"

namespace lockstep {
namespace {

namespace nn = torch::nn;

constexpr int64_t kWidth = 3;
constexpr int kTreesPerWorld = 8;

// Every choice is drawn from `random`, in the same order whether or not there
// are units.
class Node : public nn::Module {
 public:
  Node(std::mt19937_64& random, int depth) {
    const auto chance = [&](int percent) {
      return std::cmp_less(random() % 100, percent);
    };
    if (chance(75)) {
      layer_ = register_module(
          "layer",
          nn::Linear(nn::LinearOptions(kWidth, kWidth).bias(chance(60))));
      layer_->weight.set_requires_grad(chance(80));
    }
    if (chance(40))
      gain_ = register_parameter(
          "gain", at::rand({chance(50) ? 1 : kWidth}) + 0.5, chance(80));
    if (chance(25))
      register_parameter("unused",
                         at::rand({static_cast<int64_t>(random() % 4)}));
    if (chance(25)) shift_ = register_buffer("shift", at::rand({kWidth}));
    for (size_t i = depth == 0 ? 0 : random() % 4; i > 0; --i) {
      Child& child = children_.emplace_back();
      child.name = "child" + std::to_string(i);
      child.node = register_module(child.name,
                                   std::make_shared<Node>(random, depth - 1));
      child.calls = chance(70) ? 1 : static_cast<int>(random() % 3);
      if (chance(60)) child.sharding = static_cast<Sharding>(random() % 3);
    }
    // A child is tied only to this node's own layer, so the weight's owner is
    // always a unit that encloses the borrower.
    for (Child& child : children_) {
      Node& other = *child.node;
      if (!chance(35) || !layer_ || !other.layer_ || other.tied_) continue;
      TieWeights(*this, other.layer_->weight, layer_->weight);
      tied_ = other.tied_ = true;
    }
  }

  void MakeUnits() {
    for (Child& child : children_) {
      child.node->MakeUnits();
      if (!child.sharding) continue;
      Sharded unit(child.node, Group(), {*child.sharding});
      replace_module(child.name, unit);
      child.unit = unit;
    }
  }

  at::Tensor forward(at::Tensor x) {
    if (layer_) x = x + layer_(x).tanh();
    for (Child& child : children_) {
      for (int call = 0; call < child.calls; ++call)
        x = 0.8 * (child.unit ? child.unit(x) : child.node->forward(x));
    }
    if (gain_.defined()) x = x * gain_;
    return shift_.defined() ? x + shift_ : x;
  }

 private:
  struct Child {
    std::string name;
    std::shared_ptr<Node> node;
    std::optional<Sharding> sharding;
    int calls = 1;
    std::function<at::Tensor(const at::Tensor&)> unit;
  };

  nn::Linear layer_ = nullptr;
  at::Tensor gain_;
  at::Tensor shift_;
  bool tied_ = false;
  std::vector<Child> children_;
};

std::shared_ptr<Node> MakeTree(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto tree = std::make_shared<Node>(random, /*depth=*/3);
  tree->to(Device(), at::kDouble);
  return tree;
}

void CheckTree(uint64_t seed) {
  const std::shared_ptr<Node> plain = MakeTree(seed);
  const std::shared_ptr<Node> tree = MakeTree(seed);
  SetState(*tree, GatherState(*plain));
  tree->MakeUnits();
  Sharded root(tree, Group(), {static_cast<Sharding>(seed % 3)});

  const auto make_optimizer = seed % 2 == 0 ? Momentum : Adam;
  const auto reference = make_optimizer(plain->parameters());
  const auto optimizer = make_optimizer(root->parameters());
  for (int step = 0; step < 2; ++step) {
    // The input requires a gradient, so that there is a backward pass even if
    // all used parameters are frozen.
    const at::Tensor rows =
        RankValues({int64_t{2} * WorldSize(), kWidth}, at::kDouble, 0, step)
            .sin()
            .requires_grad_();
    reference->zero_grad();
    optimizer->zero_grad();
    plain->forward(rows).square().mean().backward();
    root(OwnRows({rows})[0]).square().mean().backward();
    EXPECT_NEAR(ClipGradNorm(*root, 0.5), ClipGradNorm(*plain, 0.5), 1e-9);
    reference->step();
    optimizer->step();
    ASSERT_TRUE(ShardingTest::HoldsOnlyShards(*root));
    ASSERT_TRUE(ShardingTest::SameState(*root, *plain, kRounding))
        << "step " << step;
  }

  (seed / 2 % 2 == 0 ? SaveFullCheckpoint : SaveShardedCheckpoint)(
      *root, SharedDir() / std::to_string(seed), optimizer.get());
  const std::shared_ptr<Node> loaded = MakeTree(seed);
  const auto resumed = make_optimizer(loaded->parameters());
  LoadCheckpoint(*loaded, SharedDir() / std::to_string(seed), resumed.get());
  // One more step also checks the optimizer's state.
  for (const auto& [model, own] :
       {std::pair(plain, reference), {loaded, resumed}}) {
    own->zero_grad();
    model->forward(at::ones({1, kWidth}, Float64()).requires_grad_())
        .sum()
        .backward();
    own->step();
  }
  EXPECT_TRUE(ShardingTest::SameState(*loaded, *plain, kRounding));
}

DIST_TEST(RandomTrees, AgreeWithOneProcess,
          ShardingTest::Worlds({1, 2, 3, 4, 5}).SameSeed()) {
  std::mt19937_64 seeds(Seed() + WorldSize());
  for (int i = 0; i < kTreesPerWorld && !HasFailure(); ++i) {
    const uint64_t seed = seeds();
    SCOPED_TRACE("tree " + std::to_string(seed));
    CheckTree(seed);
  }
}

}  // namespace
}  // namespace lockstep
