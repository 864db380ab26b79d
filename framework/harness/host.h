// This machine's means to start ranks: the fork server and its directory.

#ifndef LOCKSTEP_HARNESS_HOST_H_
#define LOCKSTEP_HARNESS_HOST_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "lockstep/harness/crew.h"
#include "lockstep/harness/flags.h"
#include "lockstep/harness/plan.h"
#include "lockstep/harness/spawn.h"
#include "lockstep/process/fork_server.h"
#include "lockstep/process/private_dir.h"

namespace lockstep::internal {

class Host {
 public:
  // Starts the fork server, so forked ranks see the process as it is now. The
  // arguments must outlive the host.
  Host(const Plan& plan, const Flags& flags, const Invocation& invocation,
       bool beside_plain_tests);

  // Replaces a server that has died, and names a directory for new ranks.
  absl::StatusOr<std::filesystem::path> Prepare();

  // The rest needs a Prepare() that succeeded.

  // Does not send the assignment.
  absl::StatusOr<Child> StartRank(const RankOrder& order);

  ForkServer& server() { return *server_; }
  absl::Status KillAll();

 private:
  absl::Status StartServer();

  const Plan& plan_;
  const Invocation& invocation_;
  const ForkServer::Kinship kinship_;
  const bool batch_;
  bool may_fork_ = true;
  int runs_ = 0;
  int64_t forks_ = 0;
  std::optional<PrivateDir> dir_;
  std::unique_ptr<ForkServer> server_;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_HOST_H_
