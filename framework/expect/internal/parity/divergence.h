// Compares the ranks' parts of a tensor with the reference's tensor, and
// describes the difference. These are pure functions. All tensors of values are
// flat, and float64 or complex128.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_DIVERGENCE_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_DIVERGENCE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"

namespace lockstep::internal::inline expect {

// One rank's elements of a tensor.
struct RankPart {
  int rank = 0;
  // The elements lie at `positions` of the whole tensor. If that is undefined,
  // they are consecutive from `start`.
  at::Tensor positions;
  int64_t start = 0;
  at::Tensor values;
  at::ScalarType dtype = at::kDouble;  // The dtype of the elements on the rank.

  // Returns the elements of `whole` that correspond to this part.
  at::Tensor Select(const at::Tensor& whole) const;
};

// Returns the positions that a user's function `part` picks from a tensor of
// that shape, with -1 for padding. If it does more than pick, this throws a
// c10::Error that names the `check` and the `tensor`.
at::Tensor PositionsOfPart(
    absl::FunctionRef<at::Tensor(const at::Tensor&)> part,
    at::IntArrayRef shape, std::string_view check, std::string_view tensor);

// The ranks' parts of each tensor, by the tensor's name.
using PartsByName = std::map<std::string, std::vector<RankPart>>;

// Builds the whole tensor. Each element comes from the lowest rank that has it,
// or from `fallback` if none does.
at::Tensor Assemble(const std::vector<RankPart>& parts,
                    const at::Tensor& fallback);

// The reference's values of one tensor, and how far the ranks may be from them.
struct Expectation {
  at::Tensor values;
  std::vector<int64_t> shape;
  at::Tensor allowed;  // The absolute tolerance of each element.
  // How far from 1 the BestFactor() of all elements may be. Rounding errors
  // cancel in that factor, so it reveals a wrong scale that the tolerance of
  // single elements would hide.
  std::optional<double> allowed_factor;
  // How far apart two ranks may be in an element that both hold.
  std::optional<double> allowed_between_ranks;
  // Whether the tensor is a sum or a mean over the ranks, so that a wrong
  // collective can explain a difference.
  bool reduced = false;
  // Whether rounding alone may exceed the tolerance.
  bool too_sensitive = false;
};

// Returns the least-squares factor that brings `expected` nearest to `actual`,
// or nothing if `expected` is all zeros.
std::optional<double> BestFactor(const at::Tensor& actual,
                                 const at::Tensor& expected);

struct Divergence {
  std::vector<int> ranks;
  std::string predicate;  // "is 2 times (W) that of one process"
  std::string details;    // Each line ends with a newline.
  // Whether only a few elements are off, and no factor explains them.
  bool in_few_elements = false;
};

// Returns nothing if all `parts` meet the expectation. `world` is the number of
// ranks, which the text calls W when it names a factor.
std::optional<Divergence> FindDivergence(const Expectation& expectation,
                                         const std::vector<RankPart>& parts,
                                         int world);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_DIVERGENCE_H_
