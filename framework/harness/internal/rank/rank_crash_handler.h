// Tells the supervisor where a rank was when it crashed, exited or hung.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_CRASH_HANDLER_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_CRASH_HANDLER_H_

namespace lockstep::internal::inline rank {

// See InstallCrashHandler(). A `forked` rank also checks its live mocks as it
// exits.
void InstallRankCrashHandler(bool forked);

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_CRASH_HANDLER_H_
