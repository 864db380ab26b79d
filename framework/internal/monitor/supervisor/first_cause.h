// Tells the failure that came first from the failures that it caused. The rule
// is the same for the ranks of a test and for the workers of a launch.

#ifndef LOCKSTEP_INTERNAL_MONITOR_SUPERVISOR_FIRST_CAUSE_H_
#define LOCKSTEP_INTERNAL_MONITOR_SUPERVISOR_FIRST_CAUSE_H_

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/monitor/child_messages.h"
#include "lockstep/internal/process/fork_server_protocol.h"

namespace lockstep::internal::inline monitor {

// When a child failed, and whether a peer's failure could be the reason.
struct FailureTiming {
  // Returns the timing of an exception that escaped at `time`.
  static FailureTiming OfException(const ExceptionThrown& exception,
                                   absl::Duration time);

  absl::Duration time;  // An Uptime().
  // How long before `time` the failure may have closed the child's connections.
  absl::Duration head_start;
  // Whether the failure is itself a lost connection.
  bool lost_connection = false;
};

// What a parent knows of any child's process.
struct ChildProcess {
  struct FatalSignal {
    int signal = 0;
    absl::Duration time;
  };
  struct Death {
    ExitStatus status;
    FailureTiming timing;
  };

  // Takes note of a report that the child sent at `time`.
  void Apply(const CrashReport& report, absl::Duration time);

  // Returns how the child has ended. A fatal signal counts from when the child
  // announced it, whatever the exit status turns out to be. Call this only if
  // `fatal_signal` or `end` is set.
  Death GetDeath() const;

  pid_t pid = 0;  // It is 0 until the child has reached Lockstep's code.
  std::optional<FatalSignal> fatal_signal;
  std::string terminate_reason;  // Why it called std::terminate(), if it did.
  std::optional<std::string> final_stack;
  std::optional<std::string> requested_stack;
  // The stacks of the other threads, and whether all of them have arrived.
  std::map<int, std::string> thread_stacks;
  bool has_all_stacks = false;
  std::optional<ChildEnd> end;
};

// When a child fails, its peers lose their connections to it, and they often
// report that before we hear of the failure itself. So a lost connection counts
// as a consequence if another child had, or may have had, a failure of its own
// by then. Every other failure is a cause, and the earliest is the first cause.
class CauseFinder {
 public:
  // Add all failures before asking, and those of one child in their order.
  void Add(int child, const FailureTiming& failure);

  bool IsConsequence(int child, const FailureTiming& failure) const;

 private:
  struct Blame {
    // From when on the child may have closed connections by its own fault.
    absl::Duration since = absl::InfiniteDuration();
    // Once a child has lost a connection, its later failures are not its own.
    bool lost_connection = false;
  };

  std::map<int, Blame> children_;
};

}  // namespace lockstep::internal::inline monitor

#endif  // LOCKSTEP_INTERNAL_MONITOR_SUPERVISOR_FIRST_CAUSE_H_
