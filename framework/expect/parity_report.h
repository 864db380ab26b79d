// The words of a failed parity check. Pure functions.

#ifndef LOCKSTEP_EXPECT_PARITY_REPORT_H_
#define LOCKSTEP_EXPECT_PARITY_REPORT_H_

#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/expect/divergence.h"
#include "lockstep/harness/kind.h"

namespace lockstep::internal {

// Each with what it is of, such as `the gradient of "weight"`.
using Divergences = std::vector<std::pair<std::string, Divergence>>;

// Nothing if there is no divergence. `closing` ends the details.
std::optional<Finding> ReportDivergences(const std::string& when,
                                         const Divergences& all,
                                         const std::string& closing);

// What is known of a step whose loss or gradients diverge.
struct Circumstances {
  bool loss_differs = false;
  std::vector<int> ranks_with_loss_not_finite;
  size_t gradients = 0;
  size_t gradients_that_differ = 0;
  bool ranks_have_gradients = true;
  at::ScalarType precision = at::kFloat;
  bool agrees_in_16_bits = false;
  bool draws_random_numbers = false;
  bool repeatable = true;
  bool on_gpu = false;
};

// What agrees, and the likely causes, one on each line.
std::string AdviceFor(const Circumstances& step);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_EXPECT_PARITY_REPORT_H_
