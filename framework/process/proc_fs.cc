#include "lockstep/process/proc_fs.h"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace lockstep::internal {
namespace {

// Fields of /proc/<pid>/stat, numbered as in proc(5).
constexpr size_t kParentField = 4;
constexpr size_t kThreadsField = 20;
constexpr size_t kStartTimeField = 22;

std::optional<int64_t> StatField(const std::filesystem::path& process,
                                 size_t field) {
  std::string text;
  std::getline(std::ifstream(process / "stat"), text, '\0');
  // Field 2 is the program's name, which may itself hold spaces and brackets.
  const size_t name_end = text.rfind(") ");
  if (name_end == std::string::npos) return std::nullopt;
  const std::vector<std::string_view> fields =
      absl::StrSplit(std::string_view(text).substr(name_end + 2), ' ');
  int64_t value;
  if (field - 3 >= fields.size() ||
      !absl::SimpleAtoi(fields[field - 3], &value)) {
    return std::nullopt;
  }
  return value;
}

}  // namespace

std::vector<pid_t> ChildrenOf(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end;
       entry != end; entry.increment(error)) {
    pid_t pid;
    if (absl::SimpleAtoi(entry->path().filename().native(), &pid) &&
        StatField(entry->path(), kParentField) == parent) {
      children.push_back(pid);
    }
  }
  return children;
}

int ThreadCount() {
  return static_cast<int>(StatField("/proc/self", kThreadsField).value_or(1));
}

absl::Duration ProcessAge() {
  const std::optional<int64_t> ticks = StatField("/proc/self", kStartTimeField);
  timespec now;
  if (!ticks || clock_gettime(CLOCK_BOOTTIME, &now) != 0) {
    return absl::ZeroDuration();
  }
  return std::max(absl::ZeroDuration(),
                  absl::DurationFromTimespec(now) -
                      absl::Seconds(*ticks) / sysconf(_SC_CLK_TCK));
}

}  // namespace lockstep::internal
