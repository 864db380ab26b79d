// How what the ranks hold of a tensor differs from one process's. Pure
// functions. All values are float64 or complex128, in one row.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_DIVERGENCE_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_DIVERGENCE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"

namespace lockstep::internal::inline expect {

// One rank's elements of a tensor.
struct RankPart {
  int rank = 0;
  // Where they are in the whole: at `positions`, or else from `start` on.
  at::Tensor positions;
  int64_t start = 0;
  at::Tensor values;
  at::ScalarType dtype = at::kDouble;  // That they have on the rank.

  at::Tensor Select(const at::Tensor& whole) const;
};

// What the ranks have of each tensor, by its name.
using PartsByName = std::map<std::string, std::vector<RankPart>>;

// Each element of the result is that of the lowest rank that has it.
at::Tensor Assemble(const std::vector<RankPart>& parts,
                    const at::Tensor& fallback);

struct Expectation {
  at::Tensor values;
  std::vector<int64_t> shape;
  at::Tensor allowed;  // For each element.
  // How far from 1 the factor may be that fits all elements best. Rounding
  // cancels out in it, so it shows a wrong scale that single elements would
  // hide.
  std::optional<double> allowed_factor;
  // How far apart ranks may be that hold the same element.
  std::optional<double> allowed_between_ranks;
  // Whether it is a sum or a mean over the ranks, so that a wrong collective
  // can explain a difference.
  bool reduced = false;
  bool too_sensitive = false;  // Rounding can do more than is allowed.
};

// The factor that brings `expected` nearest to `actual`, unless that is all
// zeros.
std::optional<double> BestFactor(const at::Tensor& actual,
                                 const at::Tensor& expected);

struct Divergence {
  std::vector<int> ranks;
  std::string predicate;  // "is 2 times (W) that of one process"
  std::string details;    // Whole lines.
  // Whether only a few elements are off, and no factor explains them.
  bool in_few_elements = false;
};

// `world` is the W by which factors are named.
std::optional<Divergence> FindDivergence(const Expectation& expectation,
                                         const std::vector<RankPart>& parts,
                                         int world);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_DIVERGENCE_H_
