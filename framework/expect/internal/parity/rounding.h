// The tolerances of a parity check: how far rounding alone can take a loss, a
// gradient or an update from the reference's. These are pure functions on flat
// float64 tensors.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_ROUNDING_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_ROUNDING_H_

#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"
#include "lockstep/expect/internal/parity/divergence.h"

namespace lockstep::internal::inline expect {

// The distance from 1 to the next number of `dtype`, or 0 for an integer dtype.
double EpsilonOf(at::ScalarType dtype);

// Whether `dtype` is less precise than float32.
bool IsNarrow(at::ScalarType dtype);

// The largest absolute value in `row`, or 0 if it is empty.
double Largest(const at::Tensor& row);

// Whether most elements of `row` that are not zero have as few digits as a sum
// or a mean over `ranks` of numbers in a 16-bit dtype.
bool HasDigitsOf16Bits(const at::Tensor& row, int ranks);

// Describes how a value was summed, which bounds its rounding error.
struct Reduction {
  at::ScalarType dtype;
  int64_t terms;  // The most terms that are added for one element.
  int ranks;
};

// The tolerances for sums that should equal `values`: their relative error
// times the largest value, plus the absolute error `floor`.
Expectation ExpectSums(const at::Tensor& values, const Reduction& reduction,
                       double floor = 0);

// The absolute error that rounding can leave where terms cancel, if those are
// as large as the model's `largest_gradient`.
double FloorOfModel(double largest_gradient, const Reduction& reduction);

// The tolerances for an optimizer's update from `before` to `after`, in a
// parameter stored as `dtype`.
Expectation ExpectUpdate(const at::Tensor& before, const at::Tensor& after,
                         at::ScalarType dtype);

// Moves each element up or down by the least amount that `precision` can
// represent. Probes 2n and 2n + 1 move in opposite directions. With `of_batch`,
// whole numbers are left alone, as they may be labels.
std::vector<at::Tensor> Perturbed(std::vector<at::Tensor> tensors,
                                  at::ScalarType precision, int probe,
                                  bool of_batch);

// PartRepeated() splits the batch's rows into `parts` parts, and repeats one of
// them until the batch has its old shape. Probes 0 and 1 take the first and the
// last block of consecutive rows. Probes 2 and 3 take the first and the last of
// every `parts` rows.
constexpr int kPartProbes = 4;
std::vector<at::Tensor> PartRepeated(std::vector<at::Tensor> batch, int parts,
                                     int probe);

// Measures how sensitive one tensor is to rounding. No formula can foresee
// terms that cancel, a ReLU at its kink, or how a model amplifies an error. So
// this widens ExpectSums() by the changes that were observed in probe runs, but
// never so far that a wrong scale could pass.
class Noise {
 public:
  Noise(at::Tensor values, const Reduction& reduction, double floor_of_model);

  // These record the tensor's values in a run on a PartRepeated() batch, and in
  // a run on Perturbed() weights and batch.
  void ObservePart(const at::Tensor& values);
  void ObservePerturbed(const at::Tensor& values);

  Expectation Widened() const;

 private:
  at::Tensor values_;
  Reduction reduction_;
  double floor_of_model_;
  double largest_part_ = 0;
  // The largest change that a perturbation made to each element, and to the
  // scale of the whole tensor.
  at::Tensor of_elements_;
  double of_factor_ = 0;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_ROUNDING_H_
