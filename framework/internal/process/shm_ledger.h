// Remembers POSIX shared memory in a file, so that one process can remove what
// another created and had no chance to remove.

#ifndef LOCKSTEP_INTERNAL_PROCESS_SHM_LEDGER_H_
#define LOCKSTEP_INTERNAL_PROCESS_SHM_LEDGER_H_

#include <sys/types.h>

#include <filesystem>
#include <string_view>

namespace lockstep::internal::inline process {

// Enters the segment that the caller has just created, and has open as `fd`, in
// the ledger in `dir`.
void AddToShmLedger(const std::filesystem::path& dir, std::string_view name,
                    int fd);

// Removes the ledger and its segments, but not a later segment of the same
// name.
void ClearShmLedger(const std::filesystem::path& dir);

// Removes the shared memory in which LLVM's or Intel's OpenMP has registered
// `pid`. Only a complete exit() would remove it otherwise. It may be created
// before main(), so no ledger has it.
void RemoveOpenMpRegistration(pid_t pid);

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_SHM_LEDGER_H_
