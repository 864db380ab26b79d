// Shows the part of a rank's stack that is of use to the reader.

#ifndef LOCKSTEP_INTERNAL_STACKS_STACK_TEXT_H_
#define LOCKSTEP_INTERNAL_STACKS_STACK_TEXT_H_

#include <string>

#include "absl/types/span.h"
#include "lockstep/internal/stacks/symbolize.h"

namespace lockstep::internal::inline stacks {

// Returns one line for each frame. It leaves out the frames that throw or exit
// at the top, the harness at the bottom, repeated frames, and the middle of a
// deep stack.
std::string StackText(absl::Span<const Frame> frames);

// Returns the innermost frame that is not in Lockstep, LibTorch or the runtime.
// The location of the next such frame is appended to its own: "a.cc:7 from
// b.cc:12".
Frame CallerIn(absl::Span<const Frame> frames);

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_STACK_TEXT_H_
