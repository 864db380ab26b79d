// Advice to the kernel that changes only how fast things go. A kernel that
// does not take it is no error.

#ifndef LOCKSTEP_INTERNAL_BASE_KERNEL_HINTS_H_
#define LOCKSTEP_INTERNAL_BASE_KERNEL_HINTS_H_

#include <cstddef>

namespace lockstep::internal::inline base {

// Keeps the calling thread, and all that it starts, from taking the core of a
// thread that wakes it. Gloo's loop otherwise preempts the holder of a lock
// and then spins on that lock for a whole time slice. Leaves alone a policy
// that somebody has chosen.
void PreferBatchScheduling();

// For a large buffer that is about to be written all over.
void PreferHugePages(void* data, size_t bytes);

// Makes forks of this process quicker to start and to end, at the price of one
// copy of its heap.
void PackHeapForForks();

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_KERNEL_HINTS_H_
