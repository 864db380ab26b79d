// Scopes that tell the checker about the calls in them.
//
// They need no GoogleTest and have no effect outside a test, so they can stay
// in the code under test. They affect only the calling rank: other ranks do not
// have to enter them, and they never block.

#ifndef LOCKSTEP_CHECK_SCOPES_H_
#define LOCKSTEP_CHECK_SCOPES_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "lockstep/check/failure_kind.h"

namespace lockstep {

// Labels the calls that this thread makes while the object lives. Calls that
// are matched with each other must have the same label, so the checker can tell
// apart calls whose tensors have the same shape:
//
//   for (auto& [name, value] : metrics) {
//     const lockstep::CallLabel label(name);
//     group->allreduce(value)->wait();
//   }
//
// Labels nest, as in "eval/loss". The labels of a send and its receive are
// compared only if both have one. The callbacks of a call's future run under
// the label that was in effect when the future was taken.
class [[nodiscard]] CallLabel {
 public:
  [[nodiscard]] explicit CallLabel(std::string_view label);
  CallLabel(const CallLabel&) = delete;
  CallLabel& operator=(const CallLabel&) = delete;
  ~CallLabel();

 private:
  size_t outer_size_;
};

// Lets all threads of this rank make one kind of mistake while the object
// lives, for a test that misbehaves on purpose. Such calls are passed to the
// backend unchanged.
//
//   const lockstep::Allow allow(lockstep::FailureKind::kUnwaitedWork);
//
// FailureKind::kException lets a call fail although its error is neither thrown
// to the program nor read from its work. A test needs this if it learns of the
// error only from a future, because the checker cannot see calls of hasError().
//
// Throws std::invalid_argument for any other kind that the checker does not
// report.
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

// A set of failure kinds, with one bit for each.
using KindSet = uint32_t;

inline bool Has(KindSet kinds, Kind kind) {
  return ((kinds >> static_cast<int>(kind)) & 1) != 0;
}

// Returns the kinds for which an Allow currently exists in this process.
KindSet AllowedNow();

// Returns the calling thread's current label, such as "eval/loss".
std::string& LabelNow();

}  // namespace internal::inline check
}  // namespace lockstep

#endif  // LOCKSTEP_CHECK_SCOPES_H_
