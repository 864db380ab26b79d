// One verdict from all that the ranks did, as a pure function.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_VERDICT_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_VERDICT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline verdict {

// Something that is the same on several ranks.
struct Detail {
  std::vector<int> ranks;  // One entry for each time that it happened.
  std::string text;
  std::string raw_stack;
  std::string why_no_stack;
};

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
  // The earliest first. The test failed if there is any.
  std::vector<Cause> causes;
  // What happened only because of those. Each text completes "rank 1 ...".
  std::vector<Detail> consequences;
  int64_t dropped_failures = 0;

  // Who waited for whom at the stop, unless a cause says so.
  std::vector<Row> waits;
  // After a timeout, a crash or an early exit.
  std::vector<Row> last_calls;

  // Whether ranks drew different random numbers, as the test did not seed them.
  bool drew_unseeded = false;
  // The faults that fired.
  std::vector<std::string> injected;
  // What was planned and never happened, unless those are the causes.
  std::vector<std::string> unmet_plans;

  // Set if there is no cause and all ranks skipped.
  std::optional<Skip> skip;
};

// A test passes only if every rank delivered a passing verdict and then exited
// with 0, but for those whose death was planned.
Verdict Judge(const TestRecord& record);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_VERDICT_H_
