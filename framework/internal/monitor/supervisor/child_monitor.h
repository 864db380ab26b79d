// How long a parent waits for its children after a failure, and how it stops
// them.

#ifndef LOCKSTEP_INTERNAL_MONITOR_SUPERVISOR_CHILD_MONITOR_H_
#define LOCKSTEP_INTERNAL_MONITOR_SUPERVISOR_CHILD_MONITOR_H_

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace lockstep::internal::inline monitor {

// After one child has failed, its peers get this long to fail or finish by
// themselves, because one of them may be about to report the real cause.
inline constexpr absl::Duration kGracePeriod = absl::Milliseconds(400);

// The time that a report may spend on finding the files and lines of stacks.
inline constexpr absl::Duration kSymbolizeLimit = absl::Seconds(1);

// The base of the two classes that watch children: TestRun for the ranks of a
// test, and Job for the workers of a launch. Each decides for itself when its
// children must be stopped. Both then stop them in the same steps: ask for
// their stacks if they were stuck, send SIGTERM, and finally have the fork
// server kill whatever is left. Events are read during every wait.
class ChildMonitor {
 protected:
  ~ChildMonitor() = default;

  // Reads events until `done` returns true, or for at most `limit`.
  void ReadEventsFor(absl::Duration limit, absl::FunctionRef<bool()> done);

  // Asks the children for their stacks, and waits briefly for `all_answered`.
  // The children then stay where they are until the next signal.
  void RequestStacks(absl::FunctionRef<bool()> all_answered);

  // Sends SIGTERM, and gives the children a moment to act on it.
  void Terminate();

 private:
  // Returns true if all children have ended, or can no longer be watched.
  virtual bool NothingToAwait() const = 0;

  // Waits for events until the Uptime() `until` at most, and handles them.
  virtual void ReadEvents(absl::Duration until) = 0;

  virtual void SignalAll(int signal) = 0;
};

}  // namespace lockstep::internal::inline monitor

#endif  // LOCKSTEP_INTERNAL_MONITOR_SUPERVISOR_CHILD_MONITOR_H_
