#include "lockstep/launch/internal/codec.h"

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <variant>
#include <vector>

#include "gtest/gtest.h"
#include "lockstep/internal/base/mutations.h"

namespace lockstep::internal::inline launch {
namespace {

struct Tree {
  std::variant<int64_t, std::string> label;
  std::optional<std::vector<double>> weights;
  std::map<std::string, std::vector<bool>> flags;
  std::vector<Tree> children;

  bool operator==(const Tree&) const = default;
};

Tree AnyTree(int depth, std::mt19937& random) {
  Tree tree{.label = -static_cast<int64_t>(random())};
  if (random() % 2 == 0) tree.label = Mutate("label", random);
  if (random() % 2 == 0)
    tree.weights.emplace(random() % 4, static_cast<double>(random()) / 3);
  for (auto i = random() % 4; i > 0; --i) {
    tree.flags[Mutate("", random)].push_back(random() % 2 == 0);
    if (depth > 0) tree.children.push_back(AnyTree(depth - 1, random));
  }
  return tree;
}

TEST(Codec, AnyValueArrivesAsItWasSent) {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    const Tree tree = AnyTree(3, random);
    ASSERT_TRUE(Decode<Tree>(Encode(tree)) == tree) << "round " << round;
  }
}

}  // namespace
}  // namespace lockstep::internal::inline launch
