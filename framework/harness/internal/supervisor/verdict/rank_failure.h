// What went wrong on each rank, and whether that was its own doing.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_RANK_FAILURE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_RANK_FAILURE_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"
#include "lockstep/harness/internal/supervisor/verdict/verdict.h"

namespace lockstep::internal::inline verdict {

struct RankFailure {
  int rank = 0;
  Kind kind = Kind::kError;
  FailureTiming timing;
  std::string predicate;        // Completes "rank 1 ...".
  bool whole_sentence = false;  // Unless this is set.
  std::string where;
  std::string file;
  int line = 0;
  Detail detail;
  std::optional<Problem> problem;
};

struct RankFailures {
  std::vector<RankFailure> causes;
  // Lost connections that a peer may have caused, and all that followed on the
  // same rank; likewise all that followed a finding of the checker.
  std::vector<RankFailure> effects;
};

RankFailures FindRankFailures(const TestRecord& record);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_RANK_FAILURE_H_
