// The fork servers through which workers are started.
//
// For fork and spawn, each launch forks a server of its own. A server that was
// started by exec serves one launch at a time, and is kept for the next.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_SERVERS_H_
#define LOCKSTEP_LAUNCH_INTERNAL_SERVERS_H_

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "lockstep/internal/ipc/channel.h"
#include "lockstep/internal/process/fork_server.h"
#include "lockstep/internal/process/private_dir.h"
#include "lockstep/launch/start_method.h"

namespace lockstep::internal::inline launch {

// The main function of a worker, which must call exit().
using WorkerMain = void (*)(Channel channel, bool forked);

// Remembers the program's arguments. Does not return in a worker or a fork
// server.
void TakeControl(int argc, char** argv, WorkerMain worker_main);

struct Server {
  PrivateDir dir;  // The server removes it if we are killed.
  std::unique_ptr<ForkServer> forks;
};

// Fails if this process must not use `method` now.
absl::Status CheckMayStart(StartMethod method);

absl::StatusOr<std::unique_ptr<Server>> AcquireServer(StartMethod method,
                                                      WorkerMain worker_main);

// Takes back a server, which must work and have no child left.
void ReleaseServer(StartMethod method, std::unique_ptr<Server> server);

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_SERVERS_H_
