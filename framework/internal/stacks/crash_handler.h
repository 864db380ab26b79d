// Finds out where a child was when it crashed, exited or hung.

#ifndef LOCKSTEP_INTERNAL_STACKS_CRASH_HANDLER_H_
#define LOCKSTEP_INTERNAL_STACKS_CRASH_HANDLER_H_

#include <csignal>
#include <string_view>

#include "absl/functional/function_ref.h"

namespace lockstep::internal::inline stacks {

// A child that gets this from its parent gives its main thread's stack, and
// then stays where it is until the next signal. By default it is ignored, so it
// does no harm to a child that is still loading.
inline constexpr int kStackRequestSignal = SIGURG;

// Hears only of the process that called InstallCrashHandler(), not of its
// forks. Must be safe in a signal handler. Stacks are the texts of RawStack
// objects.
class CrashListener {
 public:
  virtual void OnFault(int signal) = 0;
  // A handler of the program's own mended that fault.
  virtual void OnRecovered() = 0;
  // After a fault, or at an exit() before Finished().
  virtual void OnFinalStack(std::string_view stack) = 0;
  virtual void OnRequestedStack(std::string_view stack) = 0;
  // What made the process call std::terminate().
  virtual void OnLastWords(std::string_view words) = 0;

  // Whether the process has done its work, and an exit() is in order.
  virtual bool Finished() const = 0;

  // The last act of a forked process that has finished. Must call `end`.
  virtual void EndForked(absl::FunctionRef<void()> end) { end(); }

 protected:
  ~CrashListener() = default;
};

// Installs handlers for fatal signals, std::terminate() and exit(). Those of
// the program that were there before still run. `listener` must never die.
//
// In a `forked` process, exit() runs only the handlers and static destructors
// that are registered from now on. The others belong to its parent.
void InstallCrashHandler(CrashListener& listener, bool forked);

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_CRASH_HANDLER_H_
