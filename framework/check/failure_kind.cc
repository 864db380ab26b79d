#include "lockstep/check/failure_kind.h"

namespace lockstep::internal::inline check {

std::string_view KindName(Kind kind) {
  switch (kind) {
    case Kind::kAssertion:
      return "assertion";
    case Kind::kException:
      return "exception";
    case Kind::kCrash:
      return "crash";
    case Kind::kEarlyExit:
      return "early-exit";
    case Kind::kTimeout:
      return "timeout";
    case Kind::kSkipMismatch:
      return "skip-mismatch";
    case Kind::kReplicaDrift:
      return "replica-drift";
    case Kind::kParity:
      return "parity";
    case Kind::kLeak:
      return "leak";
    case Kind::kSanitizer:
      return "sanitizer";
    case Kind::kCollectiveMismatch:
      return "collective-mismatch";
    case Kind::kDeadlock:
      return "deadlock";
    case Kind::kUnwaitedWork:
      return "unwaited-work";
    case Kind::kBufferRace:
      return "buffer-race";
    case Kind::kStridedTensor:
      return "strided-tensor";
    case Kind::kError:
      break;
  }
  return "error";
}

bool IsCheckerKind(Kind kind) {
  return kind >= Kind::kCollectiveMismatch && kind <= Kind::kStridedTensor;
}

}  // namespace lockstep::internal::inline check
