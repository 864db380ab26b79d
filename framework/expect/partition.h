// Checks that the ranks have divided some items among them, such as the rows of
// a dataset in one epoch.
//
//   std::vector<int64_t> own_indices = sampler.Epoch(0);
//   EXPECT_PARTITION(own_indices, dataset.size());
//   EXPECT_PARTITION(own_indices, dataset.size(), mesh.group("dp"));
//
// It passes if the ranks together hold each number from 0 to n - 1 exactly
// once, in any order. Otherwise it fails as an `assertion` that lists what is
// missing, what is held more than once and what is out of range, with the
// ranks.
//
// The check runs in the ranks of a test. The optional third argument is an
// Among, by default all ranks. Each of those ranks must make the call, which
// blocks until all have, and fails on all alike. It never uses a process group.

#ifndef LOCKSTEP_EXPECT_PARTITION_H_
#define LOCKSTEP_EXPECT_PARTITION_H_

#include <cstdint>
#include <vector>

#include "lockstep/expect/group.h"
#include "lockstep/expect/internal/check_macro.h"

#define EXPECT_PARTITION(...)                         \
  EXPECT_PRED_FORMAT1(::lockstep::internal::Verbatim, \
                      ::lockstep::internal::CheckPartition(__VA_ARGS__))
#define ASSERT_PARTITION(...)                         \
  ASSERT_PRED_FORMAT1(::lockstep::internal::Verbatim, \
                      ::lockstep::internal::CheckPartition(__VA_ARGS__))

namespace lockstep::internal::inline expect {

CheckResult CheckPartition(const std::vector<int64_t>& own_indices, int64_t n,
                           const Among& among = {});

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_PARTITION_H_
