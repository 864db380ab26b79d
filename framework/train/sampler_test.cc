#include "lockstep/train/sampler.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::UnorderedElementsAreArray;

std::vector<int64_t> Order(uint64_t seed, int64_t epoch) {
  return Sampler(10, 1, {.batch_size = INT64_MAX, .seed = seed}, epoch).Rows(0);
}

TEST(Sampler, PartitionsTheRowsAsOneProcessWouldBatchThem) {
  std::mt19937 random(1);
  for (int round = 0; round < 1000; ++round) {
    const auto below = [&](int end) {
      return static_cast<int>(random() % end);
    };
    const int rows = below(50);
    const int ranks = below(5) + 1;
    const int epoch = below(3);
    SamplerOptions options{.batch_size = below(6) + 1,
                           .shuffle = below(2) == 0,
                           .seed = random(),
                           .drop_last = below(2) == 0};
    const Sampler sampler(rows, ranks, options, epoch);
    const int64_t most = options.batch_size;
    options.batch_size *= ranks;
    const Sampler alone(rows, 1, options, epoch);
    ASSERT_EQ(sampler.batches(), alone.batches());

    std::vector<int> uses(rows);
    for (int64_t batch = 0; batch < sampler.batches(); ++batch) {
      std::vector<int64_t> together;
      for (int rank = 0; rank < ranks; ++rank) {
        const std::vector<int64_t> own = sampler.Rows(batch, rank);
        ASSERT_LE(std::ssize(own), most);
        together.insert(together.end(), own.begin(), own.end());
      }
      ASSERT_THAT(together, UnorderedElementsAreArray(alone.Rows(batch)));
      for (const int64_t row : together) ASSERT_EQ(++uses.at(row), 1);
    }
    ASSERT_EQ(std::ranges::count(uses, 0),
              options.drop_last ? rows % options.batch_size : 0);
  }
}

TEST(Sampler, ReshufflesForEachEpochAndSeed) {
  EXPECT_NE(Order(0, 0), Order(0, 1));
  EXPECT_NE(Order(0, 1), Order(1, 0));
  EXPECT_NE(Order(0, 0), Order(uint64_t{1} << 32, 0));
  EXPECT_THAT(Sampler(5, 2, {.shuffle = false}, 3).Rows(0, 1),
              ElementsAre(1, 3));
}

// Resuming from a checkpoint within an epoch depends on this order.
TEST(Sampler, HasTheSameOrderInEveryRelease) {
  EXPECT_THAT(Order(7, 2), ElementsAre(2, 9, 8, 3, 1, 4, 5, 0, 7, 6));
}

TEST(Sampler, RefusesWhatMakesNoSense) {
  EXPECT_THROW(Sampler(-1, 1, {}), std::invalid_argument);
  EXPECT_THROW(Sampler(1, 0, {}), std::invalid_argument);
  EXPECT_THROW(Sampler(1, 1, {.batch_size = 0}), std::invalid_argument);
  EXPECT_THROW(Sampler(1, 1, {}).Rows(1), std::out_of_range);
  EXPECT_THROW(Sampler(1, 1, {}).Rows(0, 1), std::out_of_range);
}

}  // namespace
}  // namespace lockstep
