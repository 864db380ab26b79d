#include "lockstep/harness/internal/rank/rank_shared_memory.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>

#include "lockstep/internal/process/shm_ledger.h"

namespace lockstep::internal::inline rank {
namespace {

std::atomic<const std::filesystem::path*> ledger_dir = nullptr;

int RealShmOpen(const char* name, int flags, mode_t mode) {
  void* real = dlsym(RTLD_NEXT, "shm_open");
  return reinterpret_cast<decltype(&shm_open)>(real)(name, flags, mode);
}

int ShmOpen(const char* name, int flags, mode_t mode) {
  const std::filesystem::path* dir = ledger_dir;
  if (dir == nullptr || (flags & O_CREAT) == 0) {
    return RealShmOpen(name, flags, mode);
  }
  // Only O_EXCL tells us whether this call has created the segment.
  const int fd = RealShmOpen(name, flags | O_EXCL, mode);
  if (fd >= 0) AddToShmLedger(*dir, name, fd);
  return fd < 0 && errno == EEXIST ? RealShmOpen(name, flags, mode) : fd;
}

}  // namespace

void NoteSharedMemoryIn(const std::filesystem::path& dir) {
  ledger_dir = new std::filesystem::path(dir);
}

}  // namespace lockstep::internal::inline rank

// This is weak, so that a test may define its own shm_open().
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::weak]] int shm_open(const char* name, int flags,
                                      mode_t mode) {
  return lockstep::internal::ShmOpen(name, flags, mode);
}
