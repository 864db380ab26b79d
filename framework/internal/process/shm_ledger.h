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

// Removes the ledger and its segments. A later segment of the same name stays.
void ClearShmLedger(const std::filesystem::path& dir);

// LLVM's and Intel's OpenMP register in shared memory, and only a complete
// exit() undoes that. It may happen before main(), where no ledger sees it.
void RemoveOpenMpRegistration(pid_t pid);

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_SHM_LEDGER_H_
