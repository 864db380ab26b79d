// The environment variables of a rank.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_RANK_ENVIRONMENT_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_RANK_ENVIRONMENT_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/harness/internal/common/protocol.h"

namespace lockstep::internal::inline harness {

// Each as "NAME=value", with a NUL after it. Later ones win.
std::string VariableBlock(
    const std::vector<std::pair<std::string, std::string>>& variables);

// Such a block of those that Lockstep sets. Call it on the rank's node.
std::string RankVariables(const Assignment& assignment, int master_port);

// Removes from this process the variables by which code would take it for one
// of a launcher's job.
void ForgetLauncher();

// Also removes those of a shard or a report, and then sets `variables`.
void EnterRankEnvironment(std::string_view variables);

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_RANK_ENVIRONMENT_H_
