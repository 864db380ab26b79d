// The life of a rank.

#ifndef LOCKSTEP_HARNESS_RANK_MAIN_H_
#define LOCKSTEP_HARNESS_RANK_MAIN_H_

#include "lockstep/harness/plan.h"
#include "lockstep/process/channel.h"

namespace lockstep::internal {

// Makes this process a rank. Call it as early as possible.
void BecomeRank(Channel channel, bool forked);

// Runs the rank's test, with the environments and its suite's set-up around it,
// and exits.
[[noreturn]] void RunRank(const Plan& plan) noexcept;

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_RANK_MAIN_H_
