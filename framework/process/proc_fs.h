// What Linux's /proc says about processes.

#ifndef LOCKSTEP_PROCESS_PROC_FS_H_
#define LOCKSTEP_PROCESS_PROC_FS_H_

#include <sys/types.h>

#include <vector>

#include "absl/time/time.h"

namespace lockstep::internal {

// The children of `parent`, dead ones that it has not reaped included.
std::vector<pid_t> ChildrenOf(pid_t parent);

// How many threads this process has, or 1 if that is unknown.
int ThreadCount();

// How long ago this process was created, or zero if that is unknown.
absl::Duration ProcessAge();

}  // namespace lockstep::internal

#endif  // LOCKSTEP_PROCESS_PROC_FS_H_
