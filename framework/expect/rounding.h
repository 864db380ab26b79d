// How far rounding alone can take a loss, a gradient or an update from that of
// one process. Pure functions, on values in one row of float64.

#ifndef LOCKSTEP_EXPECT_ROUNDING_H_
#define LOCKSTEP_EXPECT_ROUNDING_H_

#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"
#include "lockstep/expect/divergence.h"

namespace lockstep::internal {

// The distance from 1 to the next number of `dtype`; 0 for whole numbers.
double EpsilonOf(at::ScalarType dtype);

// Of the absolute values; 0 if there is none.
double Largest(const at::Tensor& row);

struct Reduction {
  at::ScalarType dtype;
  int64_t terms;  // How many are added up for one element, at most.
  int ranks;
};

// For sums that should be `values`. Their terms may be as large as `scale` and
// cancel, as in the gradient of a bias before a normalisation.
Expectation ExpectSums(const at::Tensor& values, double scale,
                       const Reduction& reduction);

// For the change from `before` to `after`, in a parameter stored as `dtype`.
Expectation ExpectUpdate(const at::Tensor& before, const at::Tensor& after,
                         at::ScalarType dtype);

// Each element moved up or down by the least that `precision` can. Probes 2n
// and 2n + 1 move in opposite ways. Whole numbers of a batch stay, as they may
// be labels.
std::vector<at::Tensor> Nudged(std::vector<at::Tensor> tensors,
                               at::ScalarType precision, int probe,
                               bool of_batch);

// No formula knows of a ReLU at its kink, or of how a model amplifies an error.
// This widens an expectation by what nudges were seen to do to it, but never so
// far that a wrong scale could pass.
class Noise {
 public:
  explicit Noise(Expectation expectation);

  void Observe(const at::Tensor& values);
  Expectation Widened() const;

 private:
  Expectation expectation_;
  at::Tensor of_elements_;
  double of_factor_ = 0;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_EXPECT_ROUNDING_H_
