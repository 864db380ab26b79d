// Tells the supervisor where a rank was when it crashed, exited or hung.

#ifndef LOCKSTEP_HARNESS_RANK_ENDING_H_
#define LOCKSTEP_HARNESS_RANK_ENDING_H_

namespace lockstep::internal {

// See WatchEnding(). A `forked` rank also checks its live mocks as it exits.
void WatchRankEnding(bool forked);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_RANK_ENDING_H_
