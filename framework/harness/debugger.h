// Lets a debugger get at one rank.

#ifndef LOCKSTEP_HARNESS_DEBUGGER_H_
#define LOCKSTEP_HARNESS_DEBUGGER_H_

#include "lockstep/harness/record.h"

namespace lockstep::internal {

// In a rank: says how to attach, and blocks until a debugger has or SIGCONT
// comes.
void AwaitDebugger(int rank);

// In the supervisor: whether somebody may be looking at the rank, which has not
// ended. To stop the test would take it from them.
bool IsInADebugger(const RankRecord& rank);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_DEBUGGER_H_
