// A failure that names its own kind.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_FINDING_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_FINDING_H_

#include <optional>
#include <string>
#include <string_view>

#include "lockstep/check/failure_kind.h"

namespace lockstep::internal::inline harness {

// What a check across ranks has found. It travels as the message of an ordinary
// GoogleTest failure, and the ranks that report the same share one cause.
struct Finding {
  Kind kind = Kind::kAssertion;
  std::string sentence;
  std::string details;
};

// "[lockstep] <kind>: <sentence>", then the lines of the details.
std::string ToMessage(const Finding& finding);

// Nothing for any other message.
std::optional<Finding> ParseFinding(std::string_view message);

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_FINDING_H_
