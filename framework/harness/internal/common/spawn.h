// Starts a rank by executing this program again.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_SPAWN_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_SPAWN_H_

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/internal/ipc/channel.h"

namespace lockstep::internal::inline harness {

// How this program was started.
struct Invocation {
  std::vector<std::string> arguments;  // The first is the program's name.
  std::filesystem::path directory;
  // The arguments that are neither GoogleTest's nor Lockstep's.
  std::vector<std::string> own_arguments;
  // The Uptime() at which Bazel kills the program.
  absl::Duration kill_time = absl::InfiniteDuration();
};

// Replaces this process by a new run of the program, in which
// TakeSpawnChannel() returns `channel`. For `under`, see ExecuteSelf().
[[noreturn]] void ExecuteAsRank(const Invocation& invocation, Channel channel,
                                std::string_view under);

// Returns nothing unless this process was spawned as a rank. Programs that it
// starts in turn are not taken for ranks.
std::optional<Channel> TakeSpawnChannel();

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_SPAWN_H_
