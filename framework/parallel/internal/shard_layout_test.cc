#include "lockstep/parallel/internal/shard_layout.h"

#include <numeric>
#include <random>
#include <vector>

#include "gmock/gmock.h"

namespace lockstep::internal::inline parallel {
namespace {

using ::testing::FieldsAre;

TEST(ShardLayout, CutsThroughParametersAndPadsTheEnd) {
  const ShardLayout layout({6, 1}, 3);
  EXPECT_EQ(layout.shard_size(), 3);
  EXPECT_THAT(layout.PieceOf(0, 1), FieldsAre(3, 0, 3));
  EXPECT_THAT(layout.PieceOf(0, 2), FieldsAre(0, 0, 0));
  EXPECT_THAT(layout.PieceOf(1, 2), FieldsAre(0, 0, 1));
}

TEST(ShardLayout, GivesEachElementOnePlace) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::vector<int64_t> sizes(random() % 6);
    for (int64_t& size : sizes) size = static_cast<int64_t>(random() % 12);
    const int shards = 1 + static_cast<int>(random() % 9);
    const ShardLayout layout(sizes, shards);
    const int64_t padding =
        layout.shard_size() * shards - std::reduce(sizes.begin(), sizes.end());
    ASSERT_TRUE(padding >= 0 && padding < shards) << round;

    int64_t flat = 0;
    for (size_t i = 0; i < sizes.size(); ++i) {
      ASSERT_THAT(layout.SpanOf(i), FieldsAre(flat, sizes[i])) << round;
      for (int shard = 0; shard < shards; ++shard) {
        const Piece piece = layout.PieceOf(i, shard);
        if (piece.size == 0) continue;
        ASSERT_EQ(layout.SpanOf(i).start + piece.in_parameter, flat) << round;
        ASSERT_EQ(shard * layout.shard_size() + piece.in_shard, flat) << round;
        ASSERT_LE(piece.in_shard + piece.size, layout.shard_size()) << round;
        flat += piece.size;
      }
      ASSERT_EQ(flat, layout.SpanOf(i).start + sizes[i]) << round;
    }
  }
}

}  // namespace
}  // namespace lockstep::internal::inline parallel
