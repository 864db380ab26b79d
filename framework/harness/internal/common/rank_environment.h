// The environment variables of a rank.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_RANK_ENVIRONMENT_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_RANK_ENVIRONMENT_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/harness/internal/common/protocol.h"

namespace lockstep::internal::inline harness {

// Returns the variables as "NAME=value", each followed by a NUL. If a name
// occurs twice, the later value applies.
std::string VariableBlock(
    const std::vector<std::pair<std::string, std::string>>& variables);

// Returns a VariableBlock() of the variables that Lockstep sets for a rank.
// Call it on the rank's node.
std::string RankVariables(const Assignment& assignment, int master_port);

// Unsets the variables of torchrun, Slurm and MPI, so that code in this process
// does not take it for a member of their job.
void ForgetLauncher();

// Calls ForgetLauncher(), unsets the variables for test sharding, filters and
// report files, and then sets the VariableBlock() `variables`.
void EnterRankEnvironment(std::string_view variables);

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_RANK_ENVIRONMENT_H_
