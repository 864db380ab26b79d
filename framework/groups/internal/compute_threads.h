// Tells the checker which threads only compute for others.

#ifndef LOCKSTEP_GROUPS_INTERNAL_COMPUTE_THREADS_H_
#define LOCKSTEP_GROUPS_INTERNAL_COMPUTE_THREADS_H_

#include "absl/functional/function_ref.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline groups {

// Finds the calling thread's OpenMP team, which has no names to know it by.
// Call it before a wait.
void NoteComputeThreads();

// Gives `role` to all threads that begin during `start`. No other thread may
// start any.
void NoteThreadsOf(ThreadRole role, absl::FunctionRef<void()> start);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_COMPUTE_THREADS_H_
