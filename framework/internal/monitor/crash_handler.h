// Reports to the parent where a child was when it crashed, exited or hung.

#ifndef LOCKSTEP_INTERNAL_MONITOR_CRASH_HANDLER_H_
#define LOCKSTEP_INTERNAL_MONITOR_CRASH_HANDLER_H_

#include <csignal>

#include "absl/functional/function_ref.h"
#include "lockstep/internal/monitor/parent_link.h"

namespace lockstep::internal::inline monitor {

// A child that gets this signal from its parent sends the stack of its main
// thread, and then those of the others. The main thread then stays where it is
// until the next signal. The signal is ignored by default, so it does no harm
// to a child that is still loading.
inline constexpr int kStackRequestSignal = SIGURG;

// What ranks and workers do differently. The hooks are called only in the
// process that installed them, and not in its forks.
class CrashHooks {
 public:
  // Returns whether the child has done its work, so that an exit() is expected.
  virtual bool Finished() const = 0;

  // Is called before a fault or a premature exit() is reported. It must be safe
  // in a signal handler.
  virtual void BeforeCrashReport() {}

  // Is the last thing that a forked child does after it has finished. It must
  // call `exit`.
  virtual void ExitForked(absl::FunctionRef<void()> exit) = 0;

 protected:
  ~CrashHooks() = default;
};

// Installs handlers for fatal signals, std::terminate() and exit(). The
// program's earlier handlers still run. `link` and `hooks` must never be
// destroyed.
//
// In a `forked` process, exit() runs only the handlers and static destructors
// that are registered from now on. The others belong to its parent.
void InstallCrashHandler(const ParentLink& link, CrashHooks& hooks,
                         bool forked);

}  // namespace lockstep::internal::inline monitor

#endif  // LOCKSTEP_INTERNAL_MONITOR_CRASH_HANDLER_H_
