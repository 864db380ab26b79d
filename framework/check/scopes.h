// Scopes that tell the checker about the calls in them.
//
// They need no GoogleTest and have no effect outside a test, so they can stay
// in the code under test. No other rank need enter them, and none blocks.

#ifndef LOCKSTEP_CHECK_SCOPES_H_
#define LOCKSTEP_CHECK_SCOPES_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "lockstep/check/failure_kind.h"

namespace lockstep {

// Names the calls that this thread makes while it lives. Calls that meet must
// have the same label, which tells apart those of the same shape:
//
//   for (auto& [name, value] : metrics) {
//     const lockstep::CallLabel label(name);
//     group->allreduce(value)->wait();
//   }
//
// Labels nest, as in "eval/loss". Between a send and its receive they count
// only if both have one. The callbacks of a call's future have the label under
// which the future was taken.
class [[nodiscard]] CallLabel {
 public:
  [[nodiscard]] explicit CallLabel(std::string_view label);
  CallLabel(const CallLabel&) = delete;
  CallLabel& operator=(const CallLabel&) = delete;
  ~CallLabel();

 private:
  size_t outer_size_;
};

// Lets all threads of this rank make one kind of mistake while it lives, for a
// test that misbehaves on purpose. The backend gets such calls as they are.
//
//   const lockstep::Allow allow(lockstep::FailureKind::kUnwaitedWork);
//
// FailureKind::kException lets a call fail although its error is neither thrown
// to the program nor read from its work. A test needs that if it learns of the
// error only from a future, as the checker cannot see a look at hasError().
//
// Throws std::invalid_argument for any other kind that is not the checker's.
class [[nodiscard]] Allow {
 public:
  [[nodiscard]] explicit Allow(FailureKind kind);
  Allow(const Allow&) = delete;
  Allow& operator=(const Allow&) = delete;
  ~Allow();

 private:
  FailureKind kind_;
};

namespace internal::inline check {

using KindSet = uint32_t;

inline bool Has(KindSet kinds, Kind kind) {
  return ((kinds >> static_cast<int>(kind)) & 1) != 0;
}

KindSet AllowedNow();

// The calling thread's.
std::string& LabelNow();

}  // namespace internal::inline check
}  // namespace lockstep

#endif  // LOCKSTEP_CHECK_SCOPES_H_
