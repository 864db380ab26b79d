#include "lockstep/internal/ipc/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/status/status.h"

namespace lockstep::internal::inline ipc {
namespace {

absl::Status Failed(int error) {
  return absl::ErrnoToStatus(error, "cannot make room for the ranks' records");
}

}  // namespace

absl::StatusOr<Fd> SharedMemory::Create(const char* label, size_t bytes) {
  // Exceeding this limit would raise SIGXFSZ, which is fatal.
  if (rlimit limit; getrlimit(RLIMIT_FSIZE, &limit) == 0) {
    bytes = std::min<size_t>(bytes, limit.rlim_cur);
  }
  Fd file(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid() || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return Failed(errno);
  }
  return file;
}

absl::StatusOr<SharedMemory> SharedMemory::Map(const Fd& file,
                                               size_t least_bytes) {
  struct stat status;
  if (fstat(file.get(), &status) != 0) return Failed(errno);
  const auto bytes = static_cast<size_t>(status.st_size);
  if (bytes < least_bytes) return Failed(EFBIG);
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return Failed(errno);
  // A core dump would allocate every page.
  madvise(memory, bytes, MADV_DONTDUMP);
  return SharedMemory(static_cast<char*>(memory), bytes);
}

void SharedMemory::Unmap::operator()(char* data) const { munmap(data, bytes); }

}  // namespace lockstep::internal::inline ipc
