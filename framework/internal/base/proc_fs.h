// What Linux's /proc says about processes.

#ifndef LOCKSTEP_INTERNAL_BASE_PROC_FS_H_
#define LOCKSTEP_INTERNAL_BASE_PROC_FS_H_

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace lockstep::internal::inline base {

// The children of `parent`, dead ones that it has not reaped included.
std::vector<pid_t> ChildrenOf(pid_t parent);

struct ProcessInfo {
  std::string name;     // At most 15 bytes.
  std::string command;  // With spaces between its words.
  pid_t group = 0;
  pid_t tracer = 0;      // The debugger, if one is attached.
  bool stopped = false;  // By the debugger.
  // As they were when it was executed, with a NUL after each.
  std::string variables;
};

// Nothing if it has ended, or the kernel is taking it apart.
std::optional<ProcessInfo> InfoOf(pid_t process);

// Returns whether a debugger is attached to the process.
inline bool IsTraced(pid_t process) {
  const std::optional<ProcessInfo> info = InfoOf(process);
  return info && info->tracer != 0;
}

// How many threads this process has, or 1 if that is unknown.
int ThreadCount();

// Those of this process, and one that was open only to list them.
std::vector<int> OpenDescriptors();

struct ThreadInfo {
  enum class Rest {
    kAwake,    // Running, ready to, stopped, or at a disk.
    kParked,   // Asleep until its own process wakes it.
    kNapping,  // Asleep for a set time.
    kOther,    // Asleep, on anything else or for all that we may know.
  };

  int id = 0;
  std::string name;
  Rest rest = Rest::kAwake;
  int64_t cpu_ticks = 0;
  // The rest is known only if it is parked.
  int64_t sleeps = 0;  // How often it has gone to sleep.
  uint64_t futex = 0;  // The address on which it sleeps.
  // Whether its process has a handler for a signal that can come from outside.
  bool handles_signals = false;
};

// The live threads of the process that has `thread`, or none if unknown.
std::vector<ThreadInfo> ThreadsOf(pid_t thread);

// How long ago this process was created, or zero if that is unknown.
absl::Duration ProcessAge();

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_PROC_FS_H_
