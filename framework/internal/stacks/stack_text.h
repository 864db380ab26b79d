// Shows the part of a rank's stack that is of use to the reader.

#ifndef LOCKSTEP_INTERNAL_STACKS_STACK_TEXT_H_
#define LOCKSTEP_INTERNAL_STACKS_STACK_TEXT_H_

#include <string>

#include "absl/types/span.h"
#include "lockstep/internal/stacks/symbolize.h"

namespace lockstep::internal::inline stacks {

// One line for each frame. Leaves out the machinery of throwing and exiting at
// the top, the harness at the bottom, repeats, and the middle of a deep stack.
std::string StackText(absl::Span<const Frame> frames);

// The innermost frame that is not Lockstep's, LibTorch's or the runtime's. Its
// location goes on with that of the next: "a.cc:7 from b.cc:12".
Frame CallerIn(absl::Span<const Frame> frames);

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_STACK_TEXT_H_
