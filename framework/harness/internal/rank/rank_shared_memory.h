// Intercepts shm_open() in a rank, to learn what shared memory the rank
// creates.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_SHARED_MEMORY_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_SHARED_MEMORY_H_

#include <filesystem>

namespace lockstep::internal::inline rank {

// From now on, segments that this process and its forks create are entered in
// the ledger in `dir`. See shm_ledger.h.
void NoteSharedMemoryIn(const std::filesystem::path& dir);

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_RANK_SHARED_MEMORY_H_
