#include "lockstep/launch/internal/free_memory.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

namespace lockstep::internal::inline launch {
namespace {

namespace fs = std::filesystem;

// Reads a file in which each line has a name and a number.
std::map<std::string, int64_t> ReadTable(const fs::path& path) {
  std::map<std::string, int64_t> table;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string name;
    int64_t value;
    if (std::istringstream(line) >> name >> value) table[name] = value;
  }
  return table;
}

// Returns nothing if the file is missing or says "max".
std::optional<int64_t> ReadNumber(const fs::path& path) {
  int64_t value;
  if (std::ifstream(path) >> value) return value;
  return std::nullopt;
}

std::optional<int64_t> Headroom(const fs::path& group,
                                const std::string& kind) {
  const std::optional<int64_t> limit = ReadNumber(group / (kind + ".max"));
  if (!limit) return std::nullopt;
  return *limit - ReadNumber(group / (kind + ".current")).value_or(0);
}

fs::path OwnGroup(const fs::path& root) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("0::/")) return line.substr(4);
  }
  return {};
}

}  // namespace

std::optional<int64_t> FreeMemory(const fs::path& root) {
  constexpr int64_t kKiB = 1024;
  std::map<std::string, int64_t> machine = ReadTable(root / "proc/meminfo");
  if (!machine.contains("MemAvailable:")) return std::nullopt;
  int64_t memory = machine["MemAvailable:"] * kKiB;
  int64_t swap = machine["SwapFree:"] * kKiB;

  for (fs::path name = OwnGroup(root);; name = name.parent_path()) {
    const fs::path group = root / "sys/fs/cgroup" / name;
    if (const std::optional<int64_t> left = Headroom(group, "memory")) {
      std::map<std::string, int64_t> use = ReadTable(group / "memory.stat");
      memory =
          std::min(memory, *left + use["active_file"] + use["inactive_file"] +
                               use["slab_reclaimable"]);
    }
    swap = std::min(swap, Headroom(group, "memory.swap").value_or(swap));
    if (!name.has_relative_path()) return std::max<int64_t>(memory + swap, 0);
  }
}

}  // namespace lockstep::internal::inline launch
