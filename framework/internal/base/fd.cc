#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/base/clock.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ctime>

namespace lockstep::internal::inline base {

void Fd::Reset(int fd) {
  if (fd_ >= 0) close(fd_);
  fd_ = fd;
}

absl::StatusOr<Pipe> MakePipe() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a pipe");
  }
  return Pipe{.read_end = Fd(ends[0]), .write_end = Fd(ends[1])};
}

absl::Status WriteAll(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written =
        TEMP_FAILURE_RETRY(write(fd, bytes.data(), bytes.size()));
    if (written < 0) return absl::ErrnoToStatus(errno, "cannot write");
    bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

bool PollUntil(absl::Span<pollfd> fds, absl::Duration deadline) {
  while (true) {
    const timespec left = absl::ToTimespec(
        std::clamp(deadline - Uptime(), absl::ZeroDuration(), absl::Hours(1)));
    if (ppoll(fds.data(), fds.size(), &left, nullptr) > 0) return true;
    if (Uptime() >= deadline) return false;
  }
}

void RaiseOpenFileLimit() {
  rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace lockstep::internal::inline base
