// A base for tests of sharded models. Depend on
// "@lockstep//framework:sharding_fixture".
//
//   class MyNet : public lockstep::ShardingTest {};
//
//   // SameSeed() gives all ranks the same plain model.
//   DIST_TEST_F(MyNet, InitialisesAsThePlainOne, MyNet::Worlds().SameSeed()) {
//     Net plain(std::nullopt), net(Units());
//     lockstep::SetState(*net, lockstep::GatherState(*plain));
//     torch::manual_seed(1);
//     plain->apply(Initialise);
//     torch::manual_seed(1);
//     lockstep::Apply(*net, Initialise);
//     EXPECT_TRUE(SameState(*net, *plain));
//     EXPECT_TRUE(HoldsOnlyShards(*net));
//   }

#ifndef LOCKSTEP_SHARDING_FIXTURE_H_
#define LOCKSTEP_SHARDING_FIXTURE_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/parallel/sharded.h"
#include "lockstep/torch.h"

namespace lockstep {

// The group and options with which a model creates its sharded units.
struct UnitRecipe {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  ShardingOptions options;
};

// A layer that is a unit if there is a recipe, so that one class is both the
// sharded model and the plain one to compare it with.
template <typename Holder>
class MaybeSharded {
 public:
  // Registers the layer, or the unit around it, in `parent`.
  MaybeSharded(torch::nn::Module& parent, const std::string& name, Holder layer,
               const std::optional<UnitRecipe>& recipe)
      : layer_(std::move(layer)) {
    if (!recipe) {
      parent.register_module(name, layer_);
      return;
    }
    unit_ = parent.register_module(
        name, Sharded<Holder>(layer_, recipe->group, recipe->options));
  }

  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) {
    return unit_ ? unit_(std::forward<Arguments>(arguments)...)
                 : layer_->forward(std::forward<Arguments>(arguments)...);
  }

  auto* operator->() { return layer_.get(); }

 private:
  Holder layer_;
  Sharded<Holder> unit_ = nullptr;
};

class ShardingTest : public testing::Test {
 public:
  // Returns worlds of these sizes on three backends: Gloo on the CPU, NCCL, and
  // Gloo on one GPU. They are skipped if LibTorch has no distributed support.
  static World Worlds(const std::vector<int>& sizes = {1, 2, 3, 4});
  // A world on the CPU whose ranks are spawned. It is also skipped under the
  // sanitizers that keep a rank from starting in time.
  static World SpawnedWorld(int size);

  // A recipe for units that are sharded over Group(). Call it in a rank.
  static UnitRecipe Units(Sharding sharding = Sharding::kFull) {
    return {Group(), {.sharding = sharding}};
  }

  // Checks that the gathered parameters and buffers match by name. The match is
  // exact by default, or within `tolerance` as in TensorNear(). Every rank must
  // call it, and it blocks as GatherState() does.
  static testing::AssertionResult SameState(const torch::nn::Module& actual,
                                            const torch::nn::Module& expected,
                                            const Tolerance& tolerance = {
                                                .rtol = 0, .atol = 0});

  // Checks that `root` has sharded units, that all are idle, and that the
  // parameters of each take no more memory than this rank's share, rounded up.
  // It does not communicate or block.
  static testing::AssertionResult HoldsOnlyShards(
      const torch::nn::Module& root);
};

// A fixture for DIST_TEST_P that runs with each Sharding. Instantiate it with
// INSTANTIATE_TEST_SUITE_P(, Suite, EachSharding::All(),
// testing::PrintToStringParamName()).
class EachSharding : public ShardingTest,
                     public testing::WithParamInterface<Sharding> {
 public:
  static auto All() {
    return testing::Values(Sharding::kFull, Sharding::kGradientsAndOptimizer,
                           Sharding::kNone);
  }
  static UnitRecipe Units() { return ShardingTest::Units(GetParam()); }
};

}  // namespace lockstep

#endif  // LOCKSTEP_SHARDING_FIXTURE_H_
