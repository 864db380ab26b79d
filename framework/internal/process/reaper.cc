#include "lockstep/internal/process/reaper.h"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/process/private_dir.h"
#include "lockstep/internal/process/shm_ledger.h"

namespace lockstep::internal::inline process {
namespace {

// How long to wait for killed processes once the owner is gone.
constexpr absl::Duration kLastWait = absl::Seconds(2);

}  // namespace

Reaper::Reaper(Owner owner) : owner_(std::move(owner)) {
  // Outside the owner's process group, we survive Ctrl-C and can clean up.
  setpgid(0, 0);
  prctl(PR_GET_NAME, owner_name_);
  prctl(PR_SET_NAME, kReaperName);
  sigset_t signals;
  sigfillset(&signals);
  sigprocmask(SIG_SETMASK, &signals, &owner_mask_);
  // Where SIGCHLD is ignored, exit statuses are lost.
  const struct sigaction default_action = {};
  sigaction(SIGCHLD, &default_action, &owner_child_action_);

  // Orphans become our children, so none can hide from KillChildren().
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // We need a signal for the owner's death, because its channel stays open
  // while a fork of it lives on.
  prctl(PR_SET_PDEATHSIG, SIGCHLD);
  wake_ups_ = SignalFd(SIGCHLD);
}

bool Reaper::Wait(pollfd& other) {
  if (!wake_ups_.valid() ||
      (!owner_.pidfd.valid() && getppid() != owner_.pid)) {
    return false;
  }
  pollfd fds[] = {other,
                  {.fd = wake_ups_.get(), .events = POLLIN},
                  {.fd = owner_.pidfd.get(), .events = POLLIN}};
  PollUntil(absl::MakeSpan(fds), absl::InfiniteDuration());
  other = fds[0];
  return fds[2].revents == 0;
}

bool Reaper::Reap(absl::FunctionRef<void(pid_t pid, int status)> on_end) {
  signalfd_siginfo ignored;
  while (read(wake_ups_.get(), &ignored, sizeof(ignored)) > 0) {
  }
  while (true) {
    int status;
    const pid_t pid = waitpid(-1, &status, WNOHANG | __WALL);
    if (pid <= 0) return pid == 0;
    RemoveOpenMpRegistration(pid);
    on_end(pid, status);
  }
}

void Reaper::Leave() {
  wake_ups_.Reset();
  owner_.pidfd.Reset();
  prctl(PR_SET_NAME, owner_name_);
  sigaction(SIGCHLD, &owner_child_action_, nullptr);
  sigprocmask(SIG_SETMASK, &owner_mask_, nullptr);
}

void Reaper::CleanUpAndExit(const std::filesystem::path& scratch_dir) {
  const absl::Duration deadline = Uptime() + kLastWait;
  pollfd wake_up{.fd = wake_ups_.get(), .events = POLLIN};
  while (Reap([](pid_t /*pid*/, int /*status*/) {})) {
    KillChildren();
    if (!PollUntil({&wake_up, 1}, deadline)) break;
  }
  RemoveOpenMpRegistration(owner_.pid);
  RemoveOpenMpRegistration(getpid());
  if (!scratch_dir.empty()) {
    ClearShmLedger(scratch_dir);
    RemoveTree(scratch_dir);
  }
  _exit(EXIT_SUCCESS);
}

std::vector<pid_t> OwnChildren() {
  std::vector<pid_t> children = ChildrenOf(getpid());
  // Our /proc may be that of another pid namespace.
  std::erase_if(children, [](pid_t pid) {
    siginfo_t info;
    return waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0;
  });
  return children;
}

void KillChildren() {
  for (const pid_t pid : OwnChildren()) kill(pid, SIGKILL);
}

Fd SignalFd(int signal) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, signal);
  return Fd(signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC));
}

}  // namespace lockstep::internal::inline process
