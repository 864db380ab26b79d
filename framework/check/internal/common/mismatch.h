// Calls that do not fit or never met, as pure functions of the records.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_MISMATCH_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_MISMATCH_H_

#include <optional>
#include <string>
#include <vector>

#include "lockstep/check/internal/common/problem.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline check {

// "call 4 in group "world"", or "in group "world"" for a send or a receive.
std::string PlaceOf(const Call& call, const GroupState& group);

// ArgumentsText(), and the place in brackets.
std::string PlacedArguments(const Call& call, const GroupState& group);

Row RowOf(const Call& call, const CallTableSnapshot& records);

// "last agreed: call 3, ...", and the ones before.
std::vector<std::string> AgreedNotes(const GroupState& group);

// Compare() has found `disagreement` between `a` and `b`.
Problem DescribeMismatch(const Call& a, const Call& b,
                         const Disagreement& disagreement,
                         const CallTableSnapshot& records);

// Gives a mismatch of collectives the rows of all ranks.
void AddLatecomers(const CallTableSnapshot& records, Problem& problem);

// When all ranks are done: the first call that a peer never answered.
std::optional<Problem> FindUnanswered(const CallTableSnapshot& records);

// When all ranks are done: the groups that only some of their members have
// checked, or that they have given different names or ranks.
std::optional<Problem> FindPartlyChecked(const CallTableSnapshot& records);

// The last calls of each rank, the oldest first.
std::vector<Row> LastCalls(const CallTableSnapshot& records);

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_MISMATCH_H_
