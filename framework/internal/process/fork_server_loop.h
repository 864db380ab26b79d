// The server's side of ForkServer.

#ifndef LOCKSTEP_INTERNAL_PROCESS_FORK_SERVER_LOOP_H_
#define LOCKSTEP_INTERNAL_PROCESS_FORK_SERVER_LOOP_H_

#include <sys/types.h>

#include <filesystem>

#include "lockstep/internal/ipc/channel.h"
#include "lockstep/internal/process/fork_server.h"
#include "lockstep/internal/process/reaper.h"

namespace lockstep::internal::inline process {

// Forks, and returns in the child, whose owner is the calling process. That
// process stays behind as the keeper. Once the child or `owner` is gone, or
// SIGTERM arrives, it kills all its descendants, cleans up and exits.
Owner ForkUnderKeeper(Owner owner, Channel& channel,
                      const std::filesystem::path& scratch_dir) noexcept;

// Serves until `owner` is gone, then exits.
[[noreturn]] void ServeForks(Owner owner, Channel channel,
                             const ChildMain& child_main,
                             const std::filesystem::path& scratch_dir) noexcept;

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_FORK_SERVER_LOOP_H_
