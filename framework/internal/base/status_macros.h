// Passes an error on to the caller, in a function that returns an absl::Status
// or an absl::StatusOr.
//
//   absl::StatusOr<Fd> Save(std::string_view bytes) {
//     LOCKSTEP_ASSIGN_OR_RETURN(Fd file, Create());
//     LOCKSTEP_RETURN_IF_ERROR(WriteAll(file.get(), bytes));
//     return file;
//   }

#ifndef LOCKSTEP_INTERNAL_BASE_STATUS_MACROS_H_
#define LOCKSTEP_INTERNAL_BASE_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// Evaluates an absl::Status, and returns it unless it is OK.
#define LOCKSTEP_RETURN_IF_ERROR(...)                  \
  do {                                                 \
    absl::Status lockstep_status = (__VA_ARGS__);      \
    if (!lockstep_status.ok()) return lockstep_status; \
  } while (false)

// Evaluates an absl::StatusOr, and returns its error or moves its value to
// `target`, which may be a declaration. It expands to several statements, so an
// `if` or a loop around it needs braces.
#define LOCKSTEP_ASSIGN_OR_RETURN(target, ...) \
  LOCKSTEP_ASSIGN_VIA_(LOCKSTEP_RESULT_(__LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declared here.
#define LOCKSTEP_ASSIGN_VIA_(result, target, ...) \
  auto result = (__VA_ARGS__);                    \
  if (!result.ok()) return result.status();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

// The second macro makes the preprocessor expand __LINE__ first.
#define LOCKSTEP_RESULT_(line) LOCKSTEP_RESULT_EXPANDED_(line)
#define LOCKSTEP_RESULT_EXPANDED_(line) lockstep_result_##line

#endif  // LOCKSTEP_INTERNAL_BASE_STATUS_MACROS_H_
