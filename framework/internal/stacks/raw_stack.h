// Call stacks in a form that another process can symbolize.

#ifndef LOCKSTEP_INTERNAL_STACKS_RAW_STACK_H_
#define LOCKSTEP_INTERNAL_STACKS_RAW_STACK_H_

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "absl/types/span.h"

namespace lockstep::internal::inline stacks {

// One line per frame, innermost first: "<hex address in file> <file's path>".
// Nothing here allocates, so it works in the handler of a crash.
class RawStack {
 public:
  static constexpr size_t kMaxFrames = 128;

  // Captures the calling thread's stack. In a signal handler, the stack starts
  // where the thread was interrupted.
  void Capture();

  // `addresses` point into instructions of this process.
  void Assign(absl::Span<const uintptr_t> addresses);

  std::string_view text() const { return {text_, size_}; }

 private:
  void Append(uintptr_t address, std::string_view file);

  char text_[32 * 1024];
  size_t size_ = 0;
};

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_RAW_STACK_H_
