// How much more memory this process can fill before the kernel kills something.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_FREE_MEMORY_H_
#define LOCKSTEP_LAUNCH_INTERNAL_FREE_MEMORY_H_

#include <cstdint>
#include <filesystem>
#include <optional>

namespace lockstep::internal::inline launch {

// Returns the fewest bytes that the machine or any of our control groups
// (version 2) has left, counting swap and caches that can be dropped. It reads
// proc/ and sys/ below `root`.
std::optional<int64_t> FreeMemory(const std::filesystem::path& root = "/");

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_FREE_MEMORY_H_
