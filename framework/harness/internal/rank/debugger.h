// Lets a debugger attach to one rank.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_DEBUGGER_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_DEBUGGER_H_

namespace lockstep::internal::inline rank {

// Prints how to attach to this rank, and blocks until a debugger has attached
// or SIGCONT arrives.
void AwaitDebugger(int rank);

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_DEBUGGER_H_
