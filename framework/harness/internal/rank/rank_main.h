// The main function of a rank.
//
// A rank does by hand what RUN_ALL_TESTS() would do for one test. It connects
// to its peers and waits at the start barrier. Then it runs the environments,
// the suite's set-up and the fixture, each as a step that it announces to the
// supervisor. Finally it sends its verdict, and waits for permission to exit,
// so that it closes no connection that a peer still uses.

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
