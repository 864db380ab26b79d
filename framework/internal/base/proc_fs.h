// What Linux's /proc says about processes.

#ifndef LOCKSTEP_INTERNAL_BASE_PROC_FS_H_
#define LOCKSTEP_INTERNAL_BASE_PROC_FS_H_

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace lockstep::internal::inline base {

// Returns the children of `parent`, including zombies.
std::vector<pid_t> ChildrenOf(pid_t parent);

struct ProcessInfo {
  std::string name;     // At most 15 bytes.
  std::string command;  // The arguments, joined by spaces.
  pid_t group = 0;
  pid_t tracer = 0;      // The debugger, if one is attached.
  bool stopped = false;  // Whether a debugger has stopped it.
  // The environment variables at the time of exec, each followed by a NUL.
  std::string variables;
};

// Returns nullopt if the process has exited or is exiting.
std::optional<ProcessInfo> InfoOf(pid_t process);

// Returns whether a debugger is attached to the process.
inline bool IsTraced(pid_t process) {
  const std::optional<ProcessInfo> info = InfoOf(process);
  return info && info->tracer != 0;
}

// How many threads this process has, or 1 if that is unknown.
int ThreadCount();

// Returns this process's open file descriptors. The list also has one that was
// open only while the list was being made.
std::vector<int> OpenDescriptors();

struct ThreadInfo {
  enum class State {
    kAwake,     // Running, runnable, stopped, or waiting for a disk.
    kParked,    // Asleep without a timeout, on a futex of its process alone.
    kSleeping,  // Asleep for a set time.
    kOther,     // Asleep on something else, or on something unknown.
  };

  int id = 0;
  std::string name;
  State state = State::kAwake;
  int64_t cpu_ticks = 0;
  // If it is asleep on a futex, the time within which a timeout will wake it.
  absl::Duration time_left = absl::InfiniteDuration();
  // The remaining fields are set only if the thread is parked.
  int64_t sleeps = 0;  // How often it has gone to sleep.
  uint64_t futex = 0;  // The address on which it sleeps.
  // Whether its process has a handler for a signal that can come from outside.
  bool handles_signals = false;
};

// A thread that has just exited counts as awake, because it may have started
// another.
ThreadInfo InfoOfThread(pid_t process, pid_t thread);

// Returns the live threads of the process that `thread` belongs to, or an empty
// list if they cannot be read.
std::vector<ThreadInfo> ThreadsOf(pid_t thread);

// Copies memory of a process that we may trace. Returns false if it cannot, as
// when the address is no longer mapped.
bool ReadMemory(pid_t process, uint64_t address, void* to, size_t size);

// How long ago this process was created, or zero if that is unknown.
absl::Duration ProcessAge();

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_PROC_FS_H_
