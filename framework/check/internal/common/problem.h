// What the checker has found, as plain data.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_PROBLEM_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_PROBLEM_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/check/failure_kind.h"

namespace lockstep::internal::inline check {

// One line of a table. Ranks whose lines read the same share one.
struct Row {
  int rank = 0;
  std::string action;     // "allreduce"
  std::string arguments;  // "float32[4] SUM"
  std::string raw_stack;  // Whose caller is shown.
  int64_t serial = 0;     // Of the call, if it is about one that was posted.
};

// How the message begins of the exception that keeps a call from its backend.
inline constexpr std::string_view kRefusalWords = "Lockstep's checker refused ";

struct Problem {
  Kind kind = Kind::kError;
  // Completes "rank 1 ...", unless `whole_sentence`.
  std::string sentence;
  bool whole_sentence = false;
  std::vector<Row> rows;
  std::vector<std::string> notes;

  // Whether a call was kept from the backend for it, by an exception.
  bool refusal = false;
  // Whether that was only because the group had had a refusal before.
  bool is_secondary = false;

  // The collective that ranks disagree about, for those that come later.
  uint64_t group = 0;
  int64_t number = 0;

  // How long before it was found it may have happened.
  int64_t age_ns = 0;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_PROBLEM_H_
