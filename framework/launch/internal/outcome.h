// What is known of the workers of a launch, and whom that blames.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_OUTCOME_H_
#define LOCKSTEP_LAUNCH_INTERNAL_OUTCOME_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/internal/process/fork_server.h"
#include "lockstep/internal/stacks/symbolize.h"
#include "lockstep/launch/internal/protocol.h"
#include "lockstep/launch/launch_error.h"

namespace lockstep::internal::inline launch {

struct WorkerRecord {
  // Takes note of a message from the worker.
  void Apply(const to_launcher::Message& message, absl::Duration time);

  // Whether it has ended other than by exiting with 0 after its function
  // returned, or is about to.
  bool Failed() const;
  // The same, if that began before `time`, an Uptime().
  bool FailedBefore(absl::Duration time) const;

  struct Exception {
    std::string type;
    std::string message;
    absl::Duration time;
  };
  struct Fault {
    int signal;
    absl::Duration time;
  };

  int rank = 0;
  bool arrived = false;  // It has reached InitLauncher().
  pid_t pid = 0;         // Known from then on.
  bool failed_assertion = false;
  std::optional<absl::Duration> returned;
  std::optional<Exception> exception;
  std::optional<Fault> fault;
  std::string last_words;
  std::optional<std::string> raw_stack;
  std::optional<ChildEnd> end;
};

using WorkerRecords = std::vector<WorkerRecord>;

// The error of the worker that failed first, not counting those that only lost
// their connection to it. At least one must have Failed().
LaunchError FirstCause(const WorkerRecords& records, const NamedStacks& stacks);

// The error for workers that are not done after `limit`. Blames one that is not
// waiting for a peer, if there is one.
LaunchError TimedOut(const WorkerRecords& records, const NamedStacks& stacks,
                     absl::Duration limit);

// What to do about a program that does not reach InitLauncher().
inline constexpr char kHandOverAdvice[] =
    "Add `lockstep::InitLauncher(argc, argv);` as the first line of main(), or "
    "`lockstep::Init(&argc, argv);` in a test. Workers run the program again, "
    "and that call keeps them from running the rest of main()";

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_OUTCOME_H_
