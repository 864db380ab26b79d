// Starts the processes of ranks on this machine.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_LAUNCHER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_LAUNCHER_H_

#include <filesystem>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "lockstep/harness/internal/common/flags.h"
#include "lockstep/harness/internal/common/spawn.h"
#include "lockstep/harness/internal/plan/plan.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/internal/process/fork_server.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::internal::inline processes {

// Owns the fork server and its private directory for the whole run. A child of
// the server enters the rank's environment, and then either runs the test
// directly or executes the program again. The second way, spawning, is used if
// the user asks for it, or if a fork would not be a faithful copy of a fresh
// process.
class RankLauncher {
 public:
  // Starts the fork server, so forked ranks see the process as it is now. The
  // arguments must outlive this object.
  RankLauncher(const Plan& plan, const Flags& flags,
               const Invocation& invocation, bool beside_plain_tests);

  // Returns a launcher with a fork server of its own, or null if ranks are not
  // forked. Call it before any test has run. It must not outlive this one.
  std::unique_ptr<RankLauncher> MakeSibling();

  // Replaces the fork server if it has died, and returns a path for the
  // directory of a new set of ranks.
  absl::StatusOr<std::filesystem::path> Prepare();

  // The remaining methods may be called only after Prepare() has succeeded.

  // Starts the rank's process. The caller must send it its Assignment.
  absl::StatusOr<Child> StartRank(const RankStartRequest& request);

  bool forks() const { return may_fork_; }
  ForkServer& server() { return *server_; }
  absl::Status KillAll();

 private:
  explicit RankLauncher(RankLauncher* elder);

  absl::Status StartServer();

  const Plan& plan_;
  const Invocation& invocation_;
  const ForkServer::Parentage parentage_;
  const bool batch_;
  bool may_fork_;
  RankLauncher* const elder_ = nullptr;  // The launcher that made this one.
  int runs_ = 0;
  std::optional<PrivateDir> dir_;
  std::unique_ptr<ForkServer> server_;
};

}  // namespace lockstep::internal::inline processes

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_LAUNCHER_H_
