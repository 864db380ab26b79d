#include "lockstep/expect/rank_values.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "ATen/ATen.h"
#include "lockstep/expect/group.h"

namespace lockstep {
namespace {

// All whole numbers from 0 to this are exact in `dtype`.
int64_t ExactUpTo(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kChar:
      return 127;
    case at::kByte:
      return 255;
    case at::kBFloat16:
      return 256;
    case at::kHalf:
      return 2048;
    case at::kShort:
      return 32767;
    case at::kFloat:
      return int64_t{1} << 24;
    case at::kInt:
    case at::kLong:
    case at::kDouble:
      return (int64_t{1} << 31) - 1;
    default:
      TORCH_CHECK(false, "RankValues cannot make ", dtype);
  }
}

// Returns the sum of the values of `ranks`, as int64. For each element, every
// rank of the world takes the next number from a shuffled pool. When the pool
// has too few left, it is shuffled again, until no rank would repeat its last
// number.
at::Tensor SumOfDraws(int64_t count, int64_t pool_size,
                      const std::vector<int>& ranks, uint64_t seed) {
  const int world = WorldSize();
  std::mt19937_64 random(seed);
  std::vector<int32_t> pool(pool_size);
  std::iota(pool.begin(), pool.end(), 1);
  std::vector<int32_t> last(world);
  const at::Tensor sums = at::zeros({count}, at::kLong);
  int64_t* const sum = sums.data_ptr<int64_t>();
  for (int64_t i = 0, next = pool_size; i < count; ++i, next += world) {
    if (next + world > pool_size) {
      next = 0;
      do {
        std::ranges::shuffle(pool, random);
      } while (!std::equal(last.begin(), last.end(), pool.begin(),
                           std::not_equal_to()));
    }
    std::copy_n(pool.begin() + next, world, last.begin());
    for (const int rank : ranks) sum[i] += last[rank];
  }
  return sums;
}

}  // namespace

at::Tensor RankValues(at::IntArrayRef sizes, const at::TensorOptions& options,
                      int rank, uint64_t round) {
  return SumOfRankValues(sizes, options, {rank}, round);
}

at::Tensor SumOfRankValues(at::IntArrayRef sizes,
                           const at::TensorOptions& options,
                           const std::vector<int>& ranks, uint64_t round) {
  const int world = WorldSize();
  std::vector<int> summed = ranks;
  for (int rank = 0; ranks.empty() && rank < world; ++rank)
    summed.push_back(rank);
  for (const int rank : summed) {
    TORCH_CHECK(rank >= 0 && rank < world, "RankValues: there is no rank ",
                rank, " in a world of ", world);
  }
  const at::Tensor result =
      at::empty(sizes, options.requires_grad(false).device(
                           options.device_opt().value_or(Device())));
  const int64_t room = ExactUpTo(result.scalar_type()) / world;
  TORCH_CHECK(room >= world, "RankValues: ", result.scalar_type(),
              " has no room for different values with exact sums on ", world,
              " ranks. Use a wider dtype");
  // With spare values, rounds differ even for a tensor of one element.
  constexpr int64_t kSpareValues = 16;
  const int64_t pool_size =
      std::min(room, result.numel() * world + kSpareValues);
  const auto draw = [&](uint64_t seed) {
    return SumOfDraws(result.numel(), pool_size, summed, seed).view(sizes);
  };
  if (result.is_complex()) {
    at::view_as_real(result).copy_(
        at::stack({draw(2 * round), draw(2 * round + 1)}, -1));
  } else {
    result.copy_(draw(2 * round));
  }
  return result.set_requires_grad(options.requires_grad());
}

}  // namespace lockstep
