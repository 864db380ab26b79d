// Describes exceptions.

#ifndef LOCKSTEP_INTERNAL_STACKS_EXCEPTION_TEXT_H_
#define LOCKSTEP_INTERNAL_STACKS_EXCEPTION_TEXT_H_

#include <exception>
#include <string>
#include <typeinfo>

#include "absl/functional/function_ref.h"

namespace lockstep::internal::inline stacks {

struct ExceptionText {
  std::string ToString() const { return type + ": " + message; }

  std::string type;
  std::string message;
  // Whether it, or an exception nested in it, derives from AlreadyReported.
  bool already_reported = false;
};

// If this is set, it is called instead of what().
inline std::string (*message_of)(const std::exception& exception) = nullptr;

// Returns the demangled name of `type`.
std::string NameOf(const std::type_info& type);

// Runs `action` and swallows what it throws. Calls `on_throw` from within the
// throw, before any destructor runs.
void RunWatched(absl::FunctionRef<void()> action,
                absl::FunctionRef<void(const ExceptionText&)> on_throw);

// Call it only while there is a current exception.
ExceptionText DescribeCurrentException();

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_EXCEPTION_TEXT_H_
