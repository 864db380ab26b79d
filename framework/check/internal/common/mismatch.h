// Finds and describes calls that disagree or were never matched. These are pure
// functions of a snapshot of the call table.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_MISMATCH_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_MISMATCH_H_

#include <optional>
#include <string>
#include <vector>

#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline check {

// Returns `call 4 in group "world"` for a collective, and `in group "world"`
// for a send or a receive.
std::string PlaceOf(const Call& call, const GroupState& group);

// Returns ArgumentsText(), followed by PlaceOf() in parentheses.
std::string PlacedArguments(const Call& call, const GroupState& group);

Row RowOf(const Call& call, const CallTableSnapshot& snapshot);

// Returns notes on the last collectives that the group agreed about, the latest
// first: "last agreed: call 3, ...".
std::vector<std::string> AgreedNotes(const GroupState& group);

// Describes the `disagreement` that Compare() found between `a` and `b`.
Finding DescribeMismatch(const Call& a, const Call& b,
                         const Disagreement& disagreement,
                         const CallTableSnapshot& snapshot);

// A mismatch is found between two ranks. For a collective, this replaces their
// two rows with a row for every member of the group.
void AddRowsOfAllMembers(const CallTableSnapshot& snapshot, Finding& finding);

// Returns the first call that a peer never answered. Call it only after all
// ranks have finished.
std::optional<Finding> FindUnanswered(const CallTableSnapshot& snapshot);

// Reports the groups that only some members passed to Checked(), or passed with
// different names or ranks. Call it only after all ranks have finished.
std::optional<Finding> FindPartlyChecked(const CallTableSnapshot& snapshot);

// Returns the last calls of each rank, the oldest first.
std::vector<Row> LastCalls(const CallTableSnapshot& snapshot);

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_MISMATCH_H_
