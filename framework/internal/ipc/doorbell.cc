#include "lockstep/internal/ipc/doorbell.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

absl::StatusOr<Doorbell> Doorbell::Open(const std::filesystem::path& path) {
  const Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  // Allocate the block now. Otherwise the first Ring() on a full disk would
  // raise SIGBUS.
  int error =
      file.valid() ? posix_fallocate(file.get(), 0, sizeof(Counter)) : errno;
  if (error == 0) {
    void* memory = mmap(nullptr, sizeof(Counter), PROT_READ | PROT_WRITE,
                        MAP_SHARED, file.get(), 0);
    if (memory != MAP_FAILED) return Doorbell(static_cast<Counter*>(memory));
    error = errno;
  }
  return absl::ErrnoToStatus(error, absl::StrCat("cannot use ", path.native()));
}

void Doorbell::Unmap::operator()(Counter* rings) const {
  munmap(rings, sizeof(Counter));
}

void Doorbell::Ring() const {
  rings_->fetch_add(1);
  syscall(SYS_futex, rings_.get(), FUTEX_WAKE, INT_MAX);
}

bool Doorbell::WaitUntil(absl::FunctionRef<bool()> done,
                         absl::Duration limit) const {
  const absl::Duration deadline = Uptime() + limit;
  while (true) {
    // Read the counter first, so that a Ring() during done() is not missed.
    const uint32_t seen = rings_->load();
    if (done()) return true;
    const absl::Duration left = deadline - Uptime();
    if (left <= absl::ZeroDuration()) return false;
    const timespec wait = absl::ToTimespec(std::min(left, absl::Hours(1)));
    syscall(SYS_futex, rings_.get(), FUTEX_WAIT, seen, &wait);
  }
}

}  // namespace lockstep::internal::inline ipc
