// Lists what went wrong on each rank, and tells causes from consequences.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_RANK_FAILURE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_RANK_FAILURE_H_

#include <vector>

#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline verdict {

struct RankFailures {
  std::vector<RankFailure> causes;
  // These are the lost connections that a peer may have caused, and all that
  // followed such a loss or a finding of the checker on the same rank.
  std::vector<RankFailure> consequences;
};

void SortByTime(std::vector<RankFailure>& failures);

// Returns the failures that the ranks reported, and their crashes and exits.
RankFailures FindRankFailures(const TestRecord& record);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_RANK_FAILURE_H_
