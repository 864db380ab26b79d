// Tells the supervisor where a rank was when it crashed, exited or hung.

#ifndef LOCKSTEP_HARNESS_RANK_ENDING_H_
#define LOCKSTEP_HARNESS_RANK_ENDING_H_

#include <csignal>

namespace lockstep::internal {

// A rank that gets this from its parent sends its main thread's stack, and then
// stays where it is until the next signal. By default it is ignored, so it does
// no harm to a rank that is still loading.
inline constexpr int kStackRequestSignal = SIGURG;

// Installs handlers for fatal signals, std::terminate() and exit(). Those that
// were there before still run.
//
// In a `forked` rank, exit() runs only the handlers and static destructors that
// are registered from now on. The others belong to the supervisor.
void WatchRankEnding(bool forked);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_RANK_ENDING_H_
