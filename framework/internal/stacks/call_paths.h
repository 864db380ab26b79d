// Captures call stacks quickly, for code that needs them very often.

#ifndef LOCKSTEP_INTERNAL_STACKS_CALL_PATHS_H_
#define LOCKSTEP_INTERNAL_STACKS_CALL_PATHS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

namespace lockstep::internal::inline stacks {

// Unwinding a stack takes longer than a small collective, so each stack is
// unwound only once. After that it is recognized by checking that its return
// addresses are still in the same places. Only a frame of variable size, as
// with alloca(), can make one stack be mistaken for another. This class is
// thread-safe.
class CallPaths {
 public:
  // Returns the calling thread's innermost frames, for RawStack::Assign().
  [[gnu::noinline]] std::vector<uintptr_t> Capture();

  // Returns how many stacks are cached.
  size_t size();

  // This is enough to reach from a hook in backward() to its caller.
  static constexpr size_t kMaxFrames = 64;

 private:
  struct Path {
    void Add(uintptr_t return_address, uintptr_t stack_pointer);
    bool IsCurrent() const;

    std::vector<uintptr_t> addresses;
    // Where on the stack each return address is, or null if that is unknown.
    std::vector<const uintptr_t*> places;
  };

  std::mutex mutex_;
  // The key is the address of Capture()'s frame.
  std::multimap<const void*, Path> known_;
};

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_CALL_PATHS_H_
