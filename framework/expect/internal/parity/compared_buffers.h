// The buffers of a parity check's reference that are compared with the ranks'.
//
// Unlike a gradient, a buffer may hold infinities or NaNs on purpose, as a mask
// does. It may also change its size, and the ranks may not have it. This class
// settles those cases, and leaves finite rows that compare as gradients do.

#ifndef LOCKSTEP_EXPECT_INTERNAL_PARITY_COMPARED_BUFFERS_H_
#define LOCKSTEP_EXPECT_INTERNAL_PARITY_COMPARED_BUFFERS_H_

#include <optional>
#include <string>
#include <vector>

#include "lockstep/expect/internal/parity/divergence.h"
#include "lockstep/expect/internal/parity/parity_report.h"
#include "lockstep/parallel/internal/module_walk.h"

namespace lockstep::internal::inline expect {

// An error if a name in `ignored` stands for none of the `buffers`.
std::optional<Finding> FindUnknownBuffer(
    const std::vector<Slot>& buffers, const std::vector<std::string>& ignored);

class ComparedBuffers {
 public:
  ComparedBuffers() = default;
  ComparedBuffers(std::vector<Slot> buffers,
                  const std::vector<std::string>& ignored);

  const std::vector<Slot>& slots() const { return slots_; }

  // Comes before the reference's step.
  void NoteStart();

  // Their values now, with zeros in the place of those that are not finite.
  std::vector<at::Tensor> Rows() const;

  // Comes after the reference's step. Makes `theirs` comparable with Rows(),
  // and returns the differences that it had to take out for that.
  Divergences Align(PartsByName& theirs);

  // Takes the ranks' values, so that rounding does not pile up.
  void AdoptValues(const PartsByName& theirs) const;

 private:
  std::vector<Slot> slots_;
  std::vector<at::Tensor> at_start_;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_PARITY_COMPARED_BUFFERS_H_
