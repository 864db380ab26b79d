// Checks that the ranks hold the same value, or different ones.
//
//   EXPECT_REPLICATED(model);                // Its parameters and buffers.
//   EXPECT_REPLICATED(loss) << "step " << step;
//   EXPECT_REPLICATED(norm->weight, tensor_parallel_group);
//   EXPECT_REPLICATED(epoch, {0, 2});
//   EXPECT_DISTINCT(dropout_mask);           // No two ranks have the same.
//
// A value is a tensor, a module, a number, an enum or a string; or a container,
// tuple, optional, smart pointer or plain struct of those. The same means bit
// for bit, with one shape and dtype, on whatever device.
//
// A check that would compare nothing fails the test with an `error`: that is,
// if all its tensors are undefined on all ranks, if it is a null module or an
// empty list of tensors, or if a module has parameters that are cut into
// shards. Summon those to compare them. An empty list of plain values is a
// value like any other.
//
// The checks run in the ranks of a test. The optional second argument is an
// Among, by default all ranks. Each of those ranks must make the call, which
// blocks until all have or the test's deadline passes, and fails on all alike.
// It never uses a process group.

#ifndef LOCKSTEP_EXPECT_REPLICATED_H_
#define LOCKSTEP_EXPECT_REPLICATED_H_

#include <string_view>

#include "lockstep/expect/group.h"
#include "lockstep/expect/internal/check_macro.h"
#include "lockstep/expect/internal/leaves.h"

#define EXPECT_REPLICATED(...) \
  LOCKSTEP_ACROSS_RANKS_(EXPECT, kReplicated, __VA_ARGS__)
#define ASSERT_REPLICATED(...) \
  LOCKSTEP_ACROSS_RANKS_(ASSERT, kReplicated, __VA_ARGS__)
#define EXPECT_DISTINCT(...) \
  LOCKSTEP_ACROSS_RANKS_(EXPECT, kDistinct, __VA_ARGS__)
#define ASSERT_DISTINCT(...) \
  LOCKSTEP_ACROSS_RANKS_(ASSERT, kDistinct, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses)
#define LOCKSTEP_ACROSS_RANKS_(severity, relation, value, ...)          \
  severity##_PRED_FORMAT1(::lockstep::internal::Verbatim,               \
                          ::lockstep::internal::CheckAcrossRanks(       \
                              ::lockstep::internal::Relation::relation, \
                              #value, value __VA_OPT__(, ) __VA_ARGS__))
// NOLINTEND(bugprone-macro-parentheses)

namespace lockstep::internal::inline expect {

enum class Relation { kReplicated, kDistinct };

CheckResult CompareLeaves(Relation relation, std::string_view expression,
                          const Leaves& leaves, const std::vector<int>& ranks);

// Returns the ranks of the check, or none if this rank is not among them.
// Outside a rank it throws an error that names the macro.
std::vector<int> RanksFor(Relation relation, const Among& among);

template <typename T>
CheckResult CheckAcrossRanks(Relation relation, std::string_view expression,
                             const T& value, const Among& among = {}) {
  const std::vector<int> ranks = RanksFor(relation, among);
  if (ranks.empty()) return std::nullopt;
  Leaves leaves;
  AddLeaves(value, "", leaves);
  return CompareLeaves(relation, expression, leaves, ranks);
}

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_REPLICATED_H_
