// Tells the checker which threads only compute for others.

#ifndef LOCKSTEP_GROUPS_INTERNAL_COMPUTE_THREADS_H_
#define LOCKSTEP_GROUPS_INTERNAL_COMPUTE_THREADS_H_

#include "absl/functional/function_ref.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline groups {

// Gives the threads of the caller's OpenMP team the role kCompute. They cannot
// be recognized by name. Call it before a wait.
void NoteComputeThreads();

// Gives `role` to all threads that are created while `start` runs. It gives
// none if the program has another thread, which might be the one that creates
// them.
void NoteThreadsOf(ThreadRole role, absl::FunctionRef<void()> start);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_COMPUTE_THREADS_H_
