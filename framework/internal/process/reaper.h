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

// What /proc calls such a process. It ends by itself after its owner.
inline constexpr char kReaperName[] = "lockstep-server";

struct Owner {
  pid_t pid;
  Fd pidfd;  // Needed only if it is not the reaper's parent.
};

class Reaper {
 public:
  // Blocks all signals, and leaves the owner's process group.
  explicit Reaper(Owner owner);

  // Blocks until a child has ended or `other` has its event. Returns false if
  // the owner is gone.
  bool Wait(pollfd& other);

  // Returns whether any child is left.
  bool Reap(absl::FunctionRef<void(pid_t pid, int status)> on_end);

  // In a fork: undoes what it would inherit.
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

// Those of this process that it has not reaped.
std::vector<pid_t> OwnChildren();

// Each death hands a reaper the next generation, and wakes it to kill that.
void KillChildren();

// Becomes readable when `signal`, which must be blocked, is pending.
Fd SignalFd(int signal);

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_REAPER_H_
