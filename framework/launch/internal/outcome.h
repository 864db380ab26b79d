// What the launcher knows of its workers, and the LaunchError that follows from
// it. These are pure functions.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_OUTCOME_H_
#define LOCKSTEP_LAUNCH_INTERNAL_OUTCOME_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/internal/monitor/supervisor/first_cause.h"
#include "lockstep/internal/stacks/symbolize.h"
#include "lockstep/launch/internal/protocol.h"
#include "lockstep/launch/launch_error.h"

namespace lockstep::internal::inline launch {

struct WorkerRecord : ChildProcess {
  struct Exception {
    ExceptionThrown thrown;
    absl::Duration time;
  };

  // Takes note of a message that the worker sent at `time`.
  void Apply(const to_launcher::Message& message, absl::Duration time);

  // Returns whether the worker has reached InitLauncher().
  bool HasStarted() const { return pid != 0; }
  bool HasReturned() const { return returned.has_value(); }
  bool HasEnded() const { return end.has_value(); }

  // Returns whether the worker has thrown, or has ended in any other way than
  // by exiting with 0 after its function returned.
  bool Failed() const;
  // Like Failed(), but only for a failure that began before the Uptime()
  // `time`.
  bool FailedBefore(absl::Duration time) const;

  // Returns the stack that an error message shows, if the worker has sent one.
  std::optional<std::string> RawStack() const;

  int rank = 0;
  bool failed_assertion = false;
  bool refused = false;  // Whether the checker has refused one of its calls.
  std::optional<absl::Duration> returned;  // When its function returned.
  std::optional<Exception> exception;
};

using WorkerRecords = std::vector<WorkerRecord>;

// Returns the error of the worker whose failure is the first cause, by the rule
// of CauseFinder. At least one worker must have Failed().
LaunchError FirstCause(const WorkerRecords& records, const NamedStacks& stacks);

// Returns the error for workers that are not done after `limit`. It blames one
// that is not waiting for a peer, if there is such a worker.
LaunchError TimedOut(const WorkerRecords& records, const NamedStacks& stacks,
                     absl::Duration limit);

// The fix for a program whose workers do not reach InitLauncher().
inline constexpr char kHandOverAdvice[] =
    "Add `lockstep::InitLauncher(argc, argv);` as the first line of main(), or "
    "`lockstep::Init(&argc, argv);` in a test. Workers run the program again, "
    "and that call keeps them from running the rest of main()";

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_OUTCOME_H_
