// Tells the user early of a wait that may be a deadlock.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_STALL_NOTICE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_STALL_NOTICE_H_

#include <optional>
#include <string>
#include <vector>

#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/supervisor/stuck_watch.h"

namespace lockstep::internal::inline supervisor {

// Returns a text with the `waits`, and with the threads that could still end
// them, if a rank in one of them has made no progress for 5 s. Finding the
// lines of the waits can take a second.
std::optional<std::string> StallNotice(const std::vector<Row>& waits,
                                       const StuckWatch& watch,
                                       const std::vector<RankState>& ranks);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_STALL_NOTICE_H_
