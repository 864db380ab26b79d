#include "lockstep/launch/internal/servers.h"

#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/internal/process/self_exec.h"
#include "lockstep/internal/process/test_bridge.h"
#include "lockstep/launch/internal/outcome.h"
#include "lockstep/runif/internal/gpu_probe.h"

namespace lockstep::internal::inline launch {
namespace {

using Arguments = std::vector<std::string>;

constexpr std::string_view kRole = "WORKER";

// This is null until main() has handed over control.
const Arguments* program_arguments = nullptr;

struct IdleServers {
  IdleServers() {
    // The servers would also end by themselves, but only a moment after us.
    std::atexit([] { ProcessLocal<IdleServers>().Clear(); });
  }

  void Clear() {
    const std::scoped_lock lock(mutex);
    servers.clear();
  }

  std::mutex mutex;
  std::vector<std::unique_ptr<Server>> servers;
};

std::unique_ptr<Server> TakeIdleServer() {
  auto& idle = ProcessLocal<IdleServers>();
  const std::scoped_lock lock(idle.mutex);
  while (!idle.servers.empty()) {
    std::unique_ptr<Server> server = std::move(idle.servers.back());
    idle.servers.pop_back();
    // Somebody may have killed the server, or cleaned up temporary files.
    std::error_code ignored;
    if (server->forks->KillAll().ok() &&
        std::filesystem::exists(server->dir.path(), ignored)) {
      return server;
    }
  }
  return nullptr;
}

}  // namespace

void TakeControl(int argc, char** argv, WorkerMain worker_main) {
  if (program_arguments != nullptr) return;
  program_arguments = new Arguments(argv, argv + argc);
  OpenClosedStandardStreams();
  if (std::optional<Channel> channel = TakeChannelOf(kRole)) {
    worker_main(*std::move(channel), /*forked=*/false);
  }
  ForkServer::ServeIfExecuted([worker_main](std::string_view, Channel channel) {
    worker_main(std::move(channel), /*forked=*/true);
  });
}

absl::Status CheckMayStart(StartMethod method) {
  if (program_arguments == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat(
        "main() has not handed control to Lockstep. ", kHandOverAdvice));
  }
  if (method == StartMethod::kFork && CudaIsInitialised()) {
    return absl::FailedPreconditionError(
        "cannot fork workers, because this process has initialised CUDA and "
        "they could not use it. torch::manual_seed(), any backward() and "
        "torch::cuda::is_available() initialise it too. Launch earlier, or by "
        "spawn or fork server");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Server>> AcquireServer(StartMethod method,
                                                      WorkerMain worker_main) {
  if (method == StartMethod::kForkServer) {
    if (std::unique_ptr<Server> idle = TakeIdleServer()) return idle;
  }
  absl::StatusOr<PrivateDir> dir = GuardedDir().empty()
                                       ? PrivateDir::MakeAndSweep()
                                       : PrivateDir::MakeIn(GuardedDir());
  if (!dir.ok()) return dir.status();
  const ChildMain child_main = [=](std::string_view, Channel channel) {
    if (method == StartMethod::kSpawn) {
      ResetInheritedState();
      ExecuteSelf(kRole, *program_arguments, std::move(channel));
    } else {
      worker_main(std::move(channel), /*forked=*/true);
    }
  };
  absl::StatusOr<std::unique_ptr<ForkServer>> forks =
      method == StartMethod::kForkServer
          ? ForkServer::StartByExec(*program_arguments, dir->path())
          : ForkServer::Start(child_main, dir->path());
  if (!forks.ok()) return forks.status();
  return std::make_unique<Server>(*std::move(dir), *std::move(forks));
}

void ReleaseServer(StartMethod method, std::unique_ptr<Server> server) {
  if (method != StartMethod::kForkServer) return;
  auto& idle = ProcessLocal<IdleServers>();
  const std::scoped_lock lock(idle.mutex);
  idle.servers.push_back(std::move(server));
}

}  // namespace lockstep::internal::inline launch
