// An RAII owner of file descriptors, and helpers for pipes and polling.

#ifndef LOCKSTEP_INTERNAL_BASE_FD_H_
#define LOCKSTEP_INTERNAL_BASE_FD_H_

#include <poll.h>

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"

namespace lockstep::internal::inline base {

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    Reset(std::exchange(other.fd_, -1));
    return *this;
  }
  ~Fd() { Reset(); }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  void Reset(int fd = -1);

 private:
  int fd_ = -1;
};

// Both ends close on exec.
struct Pipe {
  Fd read_end;
  Fd write_end;
};
absl::StatusOr<Pipe> MakePipe();

absl::Status WriteAll(int fd, std::string_view bytes);

// Waits for an event on one of `fds`, and returns false if Uptime() reached
// `deadline` first.
bool PollUntil(absl::Span<pollfd> fds, absl::Duration deadline);

// Raises this process's soft limit on open files to the hard limit.
void RaiseOpenFileLimit();

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_FD_H_
