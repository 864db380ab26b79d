// Describes one thing that is wrong in a test, as plain data.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_FINDING_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_FINDING_H_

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
  std::string raw_stack;  // The table shows the user's frame in it.
  int64_t serial = 0;     // The call's serial number, if it was posted.
};

// The start of the message of a RefusedCall. It is for people to read; code
// recognizes that exception by its base class AlreadyReported.
inline constexpr std::string_view kRefusalWords = "Lockstep's checker refused ";

// Whatever detects a failure describes it as a Finding: the checker, a check
// across ranks such as EXPECT_REPLICATED(), or the listener that sees a failed
// assertion. The supervisor receives this same struct. It adds the rank and the
// time to make a RankFailure, and joins equal ones into a Cause of the verdict.
struct Finding {
  Kind kind = Kind::kError;
  // One line. It completes "rank 1 ...", unless `whole_sentence` is set.
  std::string sentence;
  // Text for below the sentence. The checker uses `rows` and `notes` instead.
  std::string details;
  bool whole_sentence = false;

  // The remaining fields are set only by the checker.

  std::vector<Row> rows;           // A table of the calls involved.
  std::vector<std::string> notes;  // The lines below that table.

  // Whether the call was kept from its backend by an exception.
  bool refusal = false;
  // Whether it was refused only because its group had had a refusal before.
  bool is_secondary = false;

  // The collective that ranks disagree about. The ranks that reach it later are
  // added to `rows` before the report is written.
  uint64_t group = 0;
  int64_t number = 0;

  // How long before it was detected the failure may have happened.
  int64_t age_ns = 0;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_FINDING_H_
