// The buffers of a parity check's reference that are compared with the ranks'.
//
// Unlike a gradient, a buffer may hold infinities or NaNs on purpose, as a mask
// does. It may also change its size, and the ranks may not have it. This class
// handles those cases, and leaves flat, finite tensors that can be compared as
// gradients are.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_COMPARED_BUFFERS_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_COMPARED_BUFFERS_H_

#include <optional>
#include <string>
#include <vector>

#include "lockstep/expect/internal/parity/divergence.h"
#include "lockstep/expect/internal/parity/parity_report.h"
#include "lockstep/parallel/internal/module_walk.h"

namespace lockstep::internal::inline expect {

// Returns an error if a name in `ignored` matches none of the `buffers`.
std::optional<Finding> FindUnknownBuffer(
    const std::vector<Slot>& buffers, const std::vector<std::string>& ignored);

class ComparedBuffers {
 public:
  ComparedBuffers() = default;
  ComparedBuffers(std::vector<Slot> buffers,
                  const std::vector<std::string>& ignored);

  const std::vector<Slot>& slots() const { return slots_; }

  // Saves the buffers' values. Call it before the reference's step.
  void NoteStart();

  // Returns each buffer as a flat tensor, with zeros for infinities and NaNs.
  std::vector<at::Tensor> Rows() const;

  // Makes the ranks' buffers, `theirs`, comparable with Rows(), and returns the
  // differences that it had to remove for that. Call it after the reference's
  // step.
  Divergences Align(PartsByName& theirs);

  // Copies the ranks' values into the reference's buffers, so that rounding
  // errors do not accumulate over steps.
  void AdoptValues(const PartsByName& theirs) const;

 private:
  std::vector<Slot> slots_;
  std::vector<at::Tensor> at_start_;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_COMPARED_BUFFERS_H_
