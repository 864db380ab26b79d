// Performance hints to the kernel. They never change behavior, and it is not an
// error if the kernel ignores them.

#ifndef LOCKSTEP_INTERNAL_BASE_KERNEL_HINTS_H_
#define LOCKSTEP_INTERNAL_BASE_KERNEL_HINTS_H_

#include <cstddef>

namespace lockstep::internal::inline base {

// Switches the calling thread, and all threads and processes that it starts, to
// SCHED_BATCH, so that they do not preempt a thread that wakes them. Otherwise
// Gloo's loop preempts the holder of a lock and then spins on that lock for a
// whole time slice. A policy other than the default is left unchanged.
void PreferBatchScheduling();

// Asks for huge pages for a large buffer that is about to be written in full.
void PreferHugePages(void* data, size_t bytes);

// Moves the heap into huge pages, so that forks of this process start and exit
// faster. It costs one copy of the heap.
void PackHeapForForks();

// Moves LibTorch's code into huge pages of the page cache, so that a fresh
// process maps it with a few page faults and not hundreds. The effect outlasts
// this process. It takes at most about 0.2 s, and the next call goes on from
// where this one stopped.
void PackLibTorchCode();

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_KERNEL_HINTS_H_
