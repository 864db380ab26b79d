// Inputs under which many distributed bugs first show: shares of unequal sizes,
// a rank without rows, a tensor or a gradient that is not contiguous, and a
// group whose ranks are not those of the world.
//
//   class Mean : public testing::TestWithParam<lockstep::Shares> {};
//
//   DIST_TEST_P(Mean, IsThatOfAllRows, lockstep::World(3).SameSeed()) {
//     const at::Tensor all = at::randn({9, 4});
//     const lockstep::Batch own = lockstep::OwnRows({all}, GetParam());
//     EXPECT_THAT(MyMean(lockstep::Strided(own[0])), TensorNear(all.mean(0)));
//   }
//   INSTANTIATE_TEST_SUITE_P(, Mean, testing::ValuesIn(lockstep::kAllShares));
//
// Only GroupWithoutRankZero() communicates.

#ifndef LOCKSTEP_EXPECT_EDGE_CASES_H_
#define LOCKSTEP_EXPECT_EDGE_CASES_H_

#include <array>
#include <ostream>

#include "lockstep/parallel/tensor_types.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"

namespace lockstep {

// How rows are divided among the ranks. Each rank gets consecutive rows, and a
// single rank always gets all.
enum class Shares {
  kEven,    // As evenly as possible.
  kUneven,  // Each rank has some rows, and the last has more than the first.
  kFirstEmpty,  // The first rank has none, and the others share them evenly.
  kLastEmpty,
};

inline constexpr std::array kAllShares = {
    Shares::kEven, Shares::kUneven, Shares::kFirstEmpty, Shares::kLastEmpty};

// Prints "even", "uneven", "first_empty" or "last_empty".
std::ostream& operator<<(std::ostream& out, Shares shares);

// Returns this rank's rows of each tensor, among `group` or among all ranks. A
// scalar is left as it is. Throws c10::Error for kUneven unless there are more
// rows than ranks.
Batch OwnRows(const Batch& batch, Shares shares,
              const c10::intrusive_ptr<c10d::ProcessGroup>& group = {});

// Returns a copy whose elements have gaps between them in memory, and whose
// dimensions lie in the reverse order. Gradients flow through it.
at::Tensor Strided(const at::Tensor& tensor);

// Returns a copy, whose backward gives `tensor` a Strided() gradient. Put it on
// the result of the operation under test. Throws c10::Error if that requires no
// gradient.
at::Tensor WithStridedGradient(const at::Tensor& tensor);

// Returns the NewGroup() of all ranks but 0, in which no member has its rank of
// the world. Every rank must call it, and rank 0 gets null.
c10::intrusive_ptr<c10d::ProcessGroup> GroupWithoutRankZero();

}  // namespace lockstep

#endif  // LOCKSTEP_EXPECT_EDGE_CASES_H_
