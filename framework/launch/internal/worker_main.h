// The life of a worker, from its order to its exit.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_WORKER_MAIN_H_
#define LOCKSTEP_LAUNCH_INTERNAL_WORKER_MAIN_H_

#include <filesystem>
#include <optional>

#include "lockstep/cluster/cluster.h"
#include "lockstep/internal/ipc/channel.h"
#include "lockstep/launch/internal/call.h"
#include "lockstep/launch/launcher.h"
#include "lockstep/launch/snapshot.h"

namespace lockstep::internal::inline launch {

// The same for all workers of a launch.
struct Order {
  LaunchOptions options;
  int depth;            // 1 unless the launcher is itself a worker.
  int64_t meeting = 0;  // The same for the parts of a launch on several nodes.
  std::filesystem::path dir;
  std::filesystem::path working_dir;
  EnvironmentVariables variables;
  std::optional<Snapshot> snapshot;
  WorkerCall call;
};

// That of this process's order, or 0.
int LaunchDepth();

[[noreturn]] void RunWorker(Channel channel, bool forked);

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_WORKER_MAIN_H_
