// The environment variables of a rank.

#ifndef LOCKSTEP_HARNESS_RANK_ENVIRONMENT_H_
#define LOCKSTEP_HARNESS_RANK_ENVIRONMENT_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/harness/protocol.h"

namespace lockstep::internal {

// Whether an inherited variable would tell a rank of a job, a shard or a report
// that is not its own.
bool WouldMislead(std::string_view name);

// The variables to set, as "NAME=value" with a NUL after each. `own` come last,
// and so win.
std::string RankVariables(
    const Assignment& assignment, int master_port,
    const std::vector<std::pair<std::string, std::string>>& own);

// Removes the misleading variables from this process, and sets `variables`.
void EnterRankEnvironment(std::string_view variables);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_RANK_ENVIRONMENT_H_
