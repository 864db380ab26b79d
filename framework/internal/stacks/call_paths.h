// Call stacks for code that asks for them very often. To unwind one takes
// longer than a small collective, so each is unwound once. From then on it is
// enough to see that its return addresses are in the same places. Only a frame
// whose size varies, as by alloca(), can make one stack pass for another.

#ifndef LOCKSTEP_INTERNAL_STACKS_CALL_PATHS_H_
#define LOCKSTEP_INTERNAL_STACKS_CALL_PATHS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

namespace lockstep::internal::inline stacks {

// Thread-safe.
class CallPaths {
 public:
  // The calling thread's innermost frames, for RawStack::Assign().
  [[gnu::noinline]] std::vector<uintptr_t> Capture();

  // How many stacks it would know again.
  size_t size();

  // Enough to get from a hook in backward() to its caller.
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
  // By the address of Capture()'s frame.
  std::multimap<const void*, Path> known_;
};

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_CALL_PATHS_H_
