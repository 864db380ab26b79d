#include "lockstep/internal/process/run_in_child.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/process/exit_status.h"

namespace lockstep::internal::inline process {
namespace {

// This precedes the result. The exit status alone would not do, because a
// caller that ignores SIGCHLD never sees one.
constexpr char kResultMark = '=';

[[noreturn]] void BeChild(absl::FunctionRef<std::string()> function,
                          const Fd& pipe) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const bool written = WriteAll(pipe.get(), kResultMark + function()).ok();
  _exit(written ? EXIT_SUCCESS : EXIT_FAILURE);
}

// Returns false if the pipe was still open at `deadline`.
bool ReadToEnd(const Fd& pipe, absl::Duration deadline, std::string& bytes) {
  pollfd readable{.fd = pipe.get(), .events = POLLIN};
  while (PollUntil({&readable, 1}, deadline)) {
    char buffer[4096];
    const ssize_t size =
        TEMP_FAILURE_RETRY(read(pipe.get(), buffer, sizeof(buffer)));
    if (size <= 0) return true;
    bytes.append(buffer, size);
  }
  return false;
}

}  // namespace

ChildCall::ChildCall(absl::FunctionRef<std::string()> function) {
  absl::StatusOr<Pipe> pipe = MakePipe();
  const pid_t pid = pipe.ok() ? fork() : -1;
  if (pid == 0) BeChild(function, pipe->write_end);
  if (pid < 0) {
    pid_ = absl::ErrnoToStatus(errno, "could not be started");
    return;
  }
  pid_ = pid;
  result_ = std::move(pipe->read_end);
}

ChildCall::~ChildCall() {
  if (pid_.value_or(0) != 0) Finish(absl::ZeroDuration()).IgnoreError();
}

absl::StatusOr<std::string> ChildCall::Finish(absl::Duration limit) {
  if (!pid_.ok()) return pid_.status();
  const pid_t pid = std::exchange(*pid_, 0);
  std::string bytes;
  // A child whose pipe is open has not ended, so its id is still its own.
  const bool in_time = ReadToEnd(result_, Uptime() + limit, bytes);
  if (!in_time) kill(pid, SIGKILL);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  if (!in_time) {
    return absl::DeadlineExceededError(
        absl::StrCat("took more than ", absl::FormatDuration(limit)));
  }
  const ExitStatus exit = ExitStatus::FromWaitStatus(status);
  if (!exit.ok() || !bytes.starts_with(kResultMark)) {
    return absl::AbortedError(exit.ToString());
  }
  return bytes.substr(1);
}

}  // namespace lockstep::internal::inline process
