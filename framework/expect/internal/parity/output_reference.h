// The inference in one process that EXPECT_OUTPUT_PARITY() compares the ranks
// with.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_OUTPUT_REFERENCE_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_OUTPUT_REFERENCE_H_

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/expect/output_parity.h"

namespace lockstep::internal::inline expect {

// Returns "the output" if there is one, and otherwise a text such as "output
// 1".
std::string NameOfOutput(size_t index, size_t count);

// Inputs and weights, each with its name in a report.
using NamedInputs = std::vector<std::pair<std::string, at::Tensor>>;

// What is known of one output. The tensors are on the CPU, have the output's
// shape, and are float64 or complex128.
struct ReferenceOutput {
  at::ScalarType dtype;  // That of one process, with the inputs as given.
  at::Tensor exact;      // The result in float64.
  // How much rounding may typically change each element. It is zero for an
  // output of integers.
  at::Tensor noise;
  // The epsilon of the coarsest dtype on the way to this output.
  double epsilon = 0;
  // For an output of integers, other results that rounding has given.
  std::vector<at::Tensor> alternatives;
};

// Only the lowest rank of the check has one, and it does not communicate.
//
// Run() takes the noise from the distance between the result in the inputs'
// dtypes and that in float64. That is one sample for each element, and it
// misses terms that cancel, a ReLU at its kink and a near tie. So if the ranks
// are further off, Probe() measures it again with the last bits of all inputs
// and weights changed.
class OutputReference {
 public:
  // The arguments must outlive this object.
  OutputReference(const Batch& inputs, const ReferenceFunction& function,
                  const OutputParityOptions& options);

  // Fails if the reference is of no use, as when its result changes between
  // runs.
  CheckResult Run();
  void Probe(int world);

  const std::vector<ReferenceOutput>& outputs() const { return outputs_; }

  const NamedInputs& named_inputs() const { return named_; }

  // Whether the reference gave float64 results when it was given such inputs.
  bool follows_dtype() const { return follows_dtype_; }

 private:
  // `values` has the inputs, and then the module's parameters and buffers.
  // Returns the results on the CPU.
  std::vector<at::Tensor> Compute(const std::vector<at::Tensor>& values) const;
  bool GivesWithoutInputs(const std::vector<at::Tensor>& plain) const;
  bool IgnoresItsInputs(const std::vector<at::Tensor>& plain) const;
  at::ScalarType PrecisionOf(at::ScalarType dtype) const;
  // The factor for sums that a kernel takes in another order.
  double OrderFactor(at::ScalarType dtype) const;
  CheckResult TakeResults(const std::vector<at::Tensor>& plain,
                          const std::vector<at::Tensor>& again,
                          const std::vector<at::Tensor>& exact);

  const Batch& inputs_;
  const ReferenceFunction& function_;
  const OutputParityOptions& options_;
  std::vector<at::Tensor> weights_;  // The module's own tensors.
  std::vector<at::Tensor> values_;
  NamedInputs named_;
  std::vector<ReferenceOutput> outputs_;
  bool follows_dtype_ = true;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_OUTPUT_REFERENCE_H_
