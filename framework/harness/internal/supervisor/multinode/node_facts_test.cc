#include "lockstep/harness/internal/supervisor/multinode/node_facts.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep::internal::inline multinode {
namespace {

using ::testing::HasSubstr;

TEST(ShareOf, GivesEachRankOneNodeAndEachNodeAsMany) {
  for (int nodes = 1; nodes <= 9; ++nodes) {
    for (int size = 1; size <= 40; ++size) {
      int next = 0;
      for (int node = 0; node < nodes; ++node) {
        const Share share = ShareOf(node, nodes, size);
        EXPECT_EQ(share.first_rank, next);
        EXPECT_THAT(share.ranks,
                    testing::AnyOf(size / nodes, (size + nodes - 1) / nodes));
        next += share.ranks;
      }
      EXPECT_EQ(next, size);
      EXPECT_GT(ShareOf(0, nodes, size).ranks, 0);
    }
  }
}

TEST(FindIncompatibility, MindsSharedGpusOnlyIfTestsNeedThem) {
  std::vector<NodeFacts> nodes = {
      {.node = 0, .host = "a", .gpu_ids = {"0", "1"}},
      {.node = 1, .host = "a", .gpu_ids = {"1"}}};
  EXPECT_EQ(FindIncompatibility(nodes), "");
  nodes[0].needs_gpus = true;
  EXPECT_THAT(FindIncompatibility(nodes), HasSubstr("--nproc-per-node=1"));
  nodes[1].host = "b";
  EXPECT_EQ(FindIncompatibility(nodes), "");
}

TEST(WeakestMachine, NamesTheNodeThatLacksGpus) {
  const Machine machine =
      WeakestMachine({.gpus = 2, .gpu_bf16 = true},
                     {{.gpu_ids = {"0", "1"}, .gpu_bf16 = true},
                      {.node = 1, .host = "b", .gpu_ids = {"0"}}});
  EXPECT_EQ(machine.gpus, 1);
  EXPECT_FALSE(machine.gpu_bf16);
  EXPECT_EQ(machine.gpu_note, "on node 1 (b)");
}

}  // namespace
}  // namespace lockstep::internal::inline multinode
