// The messages between a ForkServer and its server process.

#ifndef LOCKSTEP_INTERNAL_PROCESS_FORK_SERVER_PROTOCOL_H_
#define LOCKSTEP_INTERNAL_PROCESS_FORK_SERVER_PROTOCOL_H_

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/process/exit_status.h"

namespace lockstep::internal::inline process {

// Reports that a child has ended, or could not be started.
struct ChildEnd {
  int id = 0;
  ExitStatus status;
  absl::Duration time;  // The Uptime() at which the child was reaped.
  // If this is set, the child never ran and `status` means nothing.
  std::optional<std::string> start_error;
};

namespace to_server {

// The only message that a server reads before it serves, if it was executed.
struct Serve {
  pid_t owner = 0;
  std::filesystem::path scratch_dir;
};

// Comes with the child's channel, stdout and stderr as file descriptors.
struct StartChild {
  int id = 0;
  std::string argument;
};

struct SignalChildren {
  std::vector<int> ids;
  int signal = 0;
};

struct KillAll {};
struct ListRemaining {};

using Message =
    std::variant<StartChild, SignalChildren, KillAll, ListRemaining>;

}  // namespace to_server

namespace to_owner {

// The reply to KillAll.
struct AllGone {};

// The reply to ListRemaining.
struct Remaining {
  std::vector<pid_t> pids;
};

using Message = std::variant<ChildEnd, AllGone, Remaining>;

}  // namespace to_owner

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_FORK_SERVER_PROTOCOL_H_
