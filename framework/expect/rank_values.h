// Test data that shows a mixed-up rank or position, where constants would not.
//
//   std::vector<at::Tensor> values = {RankValues({4, 8}, at::kHalf)};
//   Group()->allreduce(values)->wait();
//   EXPECT_THAT(values[0], TensorEq(SumOfRankValues({4, 8}, at::kHalf)));
//
// Call these in a rank. They do not communicate or block, so no other rank need
// make the call. They leave the random generators as they are.

#ifndef LOCKSTEP_EXPECT_RANK_VALUES_H_
#define LOCKSTEP_EXPECT_RANK_VALUES_H_

#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"
#include "lockstep/harness/rank.h"

namespace lockstep {

// The values of `rank`: positive whole numbers in no order, on Device() unless
// `options` names one. They are so small that any sum over ranks, taken in any
// order, is exact in the dtype.
//
// No two ranks have the same value at one position, and no two neighbouring
// elements of a rank are equal. All elements of all ranks differ if the dtype
// has room for that. Another `round` gives other values.
//
// Throws c10::Error for bool, and for more ranks than the dtype has room for:
// 11 for int8, 15 for uint8, 16 for bfloat16, 45 for float16, 181 for int16.
at::Tensor RankValues(at::IntArrayRef sizes,
                      const at::TensorOptions& options = {}, int rank = Rank(),
                      uint64_t round = 0);

// The sum of RankValues() over `ranks`, or over all ranks if that is empty.
at::Tensor SumOfRankValues(at::IntArrayRef sizes,
                           const at::TensorOptions& options = {},
                           const std::vector<int>& ranks = {},
                           uint64_t round = 0);

}  // namespace lockstep

#endif  // LOCKSTEP_EXPECT_RANK_VALUES_H_
