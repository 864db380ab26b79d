// How far rounding alone can take a loss, a gradient or an update from that of
// one process. Pure functions, on values in one row of float64.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_ROUNDING_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_ROUNDING_H_

#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"
#include "lockstep/expect/internal/parity/divergence.h"

namespace lockstep::internal::inline expect {

// The distance from 1 to the next number of `dtype`; 0 for whole numbers.
double EpsilonOf(at::ScalarType dtype);

// Whether it is coarser than float32.
bool IsNarrow(at::ScalarType dtype);

// Of the absolute values; 0 if there is none.
double Largest(const at::Tensor& row);

// Whether most elements of `row` that are not zero have as few digits as a sum
// or a mean over `ranks` of numbers in a 16-bit dtype.
bool HasDigitsOf16Bits(const at::Tensor& row, int ranks);

struct Reduction {
  at::ScalarType dtype;
  int64_t terms;  // How many are added up for one element, at most.
  int ranks;
};

// For sums that should be `values`. `floor` is allowed on top of the share of
// their own size.
Expectation ExpectSums(const at::Tensor& values, const Reduction& reduction,
                       double floor = 0);

// What rounding can leave of terms that cancel, if they are as large as the
// model's `largest_gradient`.
double FloorOfModel(double largest_gradient, const Reduction& reduction);

// For the change from `before` to `after`, in a parameter stored as `dtype`.
Expectation ExpectUpdate(const at::Tensor& before, const at::Tensor& after,
                         at::ScalarType dtype);

// Each element moved up or down by the least that `precision` can. Probes 2n
// and 2n + 1 move in opposite ways. Whole numbers of a batch stay, as they may
// be labels.
std::vector<at::Tensor> Perturbed(std::vector<at::Tensor> tensors,
                                  at::ScalarType precision, int probe,
                                  bool of_batch);

// The batch in its own shape, with one of `parts` parts of its rows repeated:
// the first or the last run of rows for probes 0 and 1, and the first or the
// last of every `parts` rows for probes 2 and 3.
constexpr int kPartProbes = 4;
std::vector<at::Tensor> PartRepeated(std::vector<at::Tensor> batch, int parts,
                                     int probe);

// No formula knows of terms that cancel, of a ReLU at its kink, or of how a
// model amplifies an error. This widens ExpectSums() by what probes were seen
// to do, but never so far that a wrong scale could pass.
class Noise {
 public:
  Noise(at::Tensor values, const Reduction& reduction, double floor_of_model);

  // What the values were on a PartRepeated() batch, and after a nudge.
  void ObservePart(const at::Tensor& values);
  void ObservePerturbed(const at::Tensor& values);

  Expectation Widened() const;

 private:
  at::Tensor values_;
  Reduction reduction_;
  double floor_of_model_;
  double largest_part_ = 0;
  at::Tensor of_elements_;
  double of_factor_ = 0;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_ROUNDING_H_
