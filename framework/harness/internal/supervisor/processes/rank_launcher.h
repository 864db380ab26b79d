// This machine's means to start ranks: the fork server and its directory.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_LAUNCHER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_LAUNCHER_H_

#include <cstdint>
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

class RankLauncher {
 public:
  // Starts the fork server, so forked ranks see the process as it is now. The
  // arguments must outlive this object.
  RankLauncher(const Plan& plan, const Flags& flags,
               const Invocation& invocation, bool beside_plain_tests);

  // Replaces a server that has died, and names a directory for new ranks.
  absl::StatusOr<std::filesystem::path> Prepare();

  // The rest needs a Prepare() that succeeded.

  // Does not send the assignment.
  absl::StatusOr<Child> StartRank(const RankStartRequest& request);

  ForkServer& server() { return *server_; }
  absl::Status KillAll();

 private:
  absl::Status StartServer();

  const Plan& plan_;
  const Invocation& invocation_;
  const ForkServer::Kinship kinship_;
  const bool batch_;
  bool may_fork_;
  int runs_ = 0;
  int64_t forks_ = 0;
  std::optional<PrivateDir> dir_;
  std::unique_ptr<ForkServer> server_;
};

}  // namespace lockstep::internal::inline processes

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_LAUNCHER_H_
