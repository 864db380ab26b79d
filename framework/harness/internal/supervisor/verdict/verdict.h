// Derives one verdict from all that the ranks did, as a pure function.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_VERDICT_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_VERDICT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline verdict {

// A piece of a report that is the same for several ranks.
struct Detail {
  std::vector<int> ranks;  // A rank is listed once for each occurrence.
  std::string text;
  std::string raw_stack;
  std::string why_no_stack;
};

// One reason why the test failed. It joins the RankFailures that are the same
// on several ranks, and is printed as "[lockstep] <kind>: <sentence>".
struct Cause {
  Kind kind = Kind::kError;
  std::string sentence;
  std::string file;  // Empty for the test's own file and line.
  int line = 0;
  std::vector<Detail> details;
  // The checker's table, and the lines below it.
  std::vector<Row> rows;
  std::vector<std::string> notes;
};

struct Verdict {
  // The test has failed if there is any cause. The earliest comes first.
  std::vector<Cause> causes;
  // What happened only because of the causes. Each text completes "rank 1 ...".
  std::vector<Detail> consequences;
  int64_t dropped_failures = 0;

  // Who waited for whom at the stop, unless a cause says so.
  std::vector<Row> waits;
  // The last calls of each rank, after a timeout, a crash or an early exit.
  std::vector<Row> last_calls;

  // Whether ranks drew different random numbers, as the test did not seed them.
  bool drew_unseeded = false;
  // The faults that fired.
  std::vector<std::string> injected;
  // The faults and deaths that were planned and never happened, unless they are
  // the causes themselves.
  std::vector<std::string> unmet_plans;

  // This is set if there is no cause and all ranks skipped.
  std::optional<Skip> skip;
};

// A test passes only if every rank delivered a passing verdict, and then exited
// with 0 or was kept for the next case. Ranks whose death was planned are
// exempt.
Verdict Judge(const TestRecord& record);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_VERDICT_H_
