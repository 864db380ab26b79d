// Lets a debugger get at one rank.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_DEBUGGER_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_DEBUGGER_H_

namespace lockstep::internal::inline rank {

// In a rank: says how to attach, and blocks until a debugger has or SIGCONT
// comes.
void AwaitDebugger(int rank);

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_DEBUGGER_H_
