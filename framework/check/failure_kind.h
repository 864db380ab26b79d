// The kinds of failure that a report names.

#ifndef LOCKSTEP_CHECK_FAILURE_KIND_H_
#define LOCKSTEP_CHECK_FAILURE_KIND_H_

#include <string_view>

namespace lockstep {

enum class FailureKind {
  kAssertion,
  kException,
  kCrash,
  kEarlyExit,
  kTimeout,
  kSkipMismatch,
  kReplicaDrift,
  kParity,
  kLeak,
  kSanitizer,
  kError,  // The test could not be run as it was asked for.

  // The checker reports the remaining kinds. Add a kind before the last of its
  // group, because kKindCount and IsCheckerKind() go by position.
  kCollectiveMismatch,
  kDeadlock,
  kUnwaitedWork,
  kBufferRace,
  kStridedTensor,
};

namespace internal::inline check {

using Kind = FailureKind;

inline constexpr int kKindCount = static_cast<int>(Kind::kStridedTensor) + 1;

// Returns the name that reports use for `kind`, such as "early-exit".
std::string_view KindName(Kind kind);

// Whether `kind` is one of the mistakes that the checker finds.
bool IsCheckerKind(Kind kind);

}  // namespace internal::inline check
}  // namespace lockstep

#endif  // LOCKSTEP_CHECK_FAILURE_KIND_H_
