// The life of a rank.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_MAIN_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_MAIN_H_

#include "lockstep/harness/internal/plan/plan.h"
#include "lockstep/internal/ipc/channel.h"

namespace lockstep::internal::inline rank {

// Makes this process a rank. Call it as early as possible.
void BecomeRank(Channel channel, bool forked);

// Runs the rank's test, with the environments and its suite's set-up around it,
// and exits.
[[noreturn]] void RunRank(const Plan& plan) noexcept;

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_MAIN_H_
