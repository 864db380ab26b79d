// Makes a process the one that adopts, reaps and kills its descendants.

#ifndef LOCKSTEP_INTERNAL_PROCESS_REAPER_H_
#define LOCKSTEP_INTERNAL_PROCESS_REAPER_H_

#include <sys/types.h>

#include <csignal>
#include <filesystem>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline process {

// The name of such a process in /proc. It ends by itself after its owner.
inline constexpr char kReaperName[] = "lockstep-server";

struct Owner {
  pid_t pid;
  Fd pidfd;  // Needed only if it is not the reaper's parent.
};

// The fork server and its keeper each have one. It makes the process a
// subreaper, so that all orphans below it become its children, and it turns
// SIGCHLD and the owner's death into events for Wait().
class Reaper {
 public:
  // Blocks all signals, and leaves the owner's process group.
  explicit Reaper(Owner owner);

  // Blocks until a child has ended or `other` is ready. Returns false if the
  // owner is gone.
  bool Wait(pollfd& other);

  // Reaps the children that have ended, and returns whether any child is left.
  bool Reap(absl::FunctionRef<void(pid_t pid, int status)> on_end);

  // Call this in a fork of the reaper. It restores the name and the signal
  // settings.
  void Leave();

  // Kills all descendants, and removes `scratch_dir` and the shared memory in
  // its ledger.
  [[noreturn]] void CleanUpAndExit(const std::filesystem::path& scratch_dir);

 private:
  Owner owner_;
  char owner_name_[16] = {};
  sigset_t owner_mask_;
  struct sigaction owner_child_action_;
  Fd wake_ups_;
};

// Returns the children of this process that it has not reaped.
std::vector<pid_t> OwnChildren();

// Kills the direct children. A reaper then adopts their children, so it calls
// this again after each death.
void KillChildren();

// Returns a file descriptor that is readable while `signal` is pending. The
// signal must be blocked.
Fd SignalFd(int signal);

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_REAPER_H_
