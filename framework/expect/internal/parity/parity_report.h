// Writes the failure message of a parity check. These are pure functions.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_PARITY_REPORT_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_PARITY_REPORT_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/check/internal/common/finding.h"
#include "lockstep/expect/internal/parity/divergence.h"

namespace lockstep::internal::inline expect {

// In a report, these come before the quoted name of a tensor.
inline constexpr std::string_view kGradientOf = "the gradient of ";
inline constexpr std::string_view kTheBuffer = "the buffer ";

// Pairs each divergence with its subject, such as `the gradient of "weight"`.
using Divergences = std::vector<std::pair<std::string, Divergence>>;

// Describes the first divergence in full and lists the others, or returns
// nothing if there is none. `when` may be empty, and `closing` is appended to
// the details.
std::optional<Finding> ReportDivergences(const std::string& when,
                                         const Divergences& all,
                                         const std::string& closing);

// What is known of a step whose loss, gradients or buffers diverge. The report
// gives a hint only for what is here.
struct Evidence {
  bool loss_differs = false;
  size_t gradients = 0;
  size_t gradients_that_differ = 0;
  size_t buffers_that_differ = 0;
  bool ranks_have_gradients = true;
  at::ScalarType precision = at::kFloat;

  std::vector<int> ranks_with_loss_not_finite;
  int64_t rows = 0;  // The number of rows of the batch's first tensor.
  int world = 1;
  // Whether the ranks' mean loss is what one process gets if it takes each
  // rank's rows by themselves.
  bool loss_is_mean_over_shares = false;
  bool has_batch_norm = false;  // Counts only layers in training mode.
  bool draws_random_numbers = false;
  bool repeatable = true;

  bool off_in_few_elements = false;
  bool agrees_in_16_bits = false;
  // Whether the ranks' gradients have as few digits as if they had been in 16
  // bits.
  bool has_digits_of_16_bits = false;
  bool on_gpu = false;
};

// Says what agrees, and then the likely causes, one on each line.
std::string AdviceFor(const Evidence& evidence);

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_PARITY_REPORT_H_
