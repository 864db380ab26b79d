#include "lockstep/internal/base/proc_fs.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace lockstep::internal::inline base {
namespace {

// Fields of /proc/<pid>/stat, numbered as in proc(5).
constexpr size_t kStateField = 3;
constexpr size_t kParentField = 4;
constexpr size_t kGroupField = 5;
constexpr size_t kFlagsField = 9;
constexpr size_t kUserTimeField = 14;
constexpr size_t kSystemTimeField = 15;
constexpr size_t kThreadsField = 20;
constexpr size_t kStartTimeField = 22;

std::string Contents(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return std::move(text).str();
}

class Stat {
 public:
  explicit Stat(const std::filesystem::path& process) {
    const std::string text = Contents(process / "stat");
    // Field 2 is the name, which may itself hold spaces and brackets.
    const size_t name_begin = text.find('(') + 1;
    const size_t name_end = text.rfind(") ");
    if (name_end == std::string::npos) return;
    name_ = text.substr(name_begin, name_end - name_begin);
    fields_ = absl::StrSplit(text.substr(name_end + 2), ' ');
  }

  const std::string& name() const { return name_; }

  std::string_view Text(size_t field) const {
    const size_t index = field - kStateField;
    return index < fields_.size() ? fields_[index] : std::string_view();
  }

  std::optional<int64_t> Number(size_t field) const {
    int64_t value;
    if (!absl::SimpleAtoi(Text(field), &value)) return std::nullopt;
    return value;
  }

 private:
  std::string name_;
  std::vector<std::string> fields_;
};

// `timeout` is the address of the futex operation's timespec.
absl::Duration TimeLeftInFutex(pid_t thread, uint64_t operation,
                               uint64_t timeout) {
  timespec given;
  if (!ReadMemory(thread, timeout, &given, sizeof(given)))
    return absl::InfiniteDuration();
  // Only FUTEX_WAIT_BITSET takes a deadline in place of a duration.
  timespec now = {};
  if ((operation & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET) {
    const bool real_time = (operation & FUTEX_CLOCK_REALTIME) != 0;
    clock_gettime(real_time ? CLOCK_REALTIME : CLOCK_MONOTONIC, &now);
  }
  return absl::DurationFromTimespec(given) - absl::DurationFromTimespec(now);
}

// Whether no other process can have the memory at `address`.
bool IsInPrivateMemory(const std::filesystem::path& thread, uint64_t address) {
  std::ifstream maps(thread / "maps");
  for (std::string line; std::getline(maps, line);) {
    // A line begins like "7f00-7fff rw-p". They are sorted by address.
    const std::vector<std::string_view> words =
        absl::StrSplit(line, absl::MaxSplits(absl::ByAnyChar("- "), 2));
    uint64_t end = 0;
    if (words.size() == 3 && absl::SimpleHexAtoi(words[1], &end) &&
        address < end) {
      return words[2].substr(0, 4).ends_with('p');
    }
  }
  return false;
}

// Classifies a sleeping thread by its system call. Reading that needs
// permission to trace the process.
ThreadInfo::State StateOfSleeper(const std::filesystem::path& thread,
                                 ThreadInfo& info) {
  using State = ThreadInfo::State;
  // The file has the system call's number, and then its arguments.
  const std::vector<std::string> words =
      absl::StrSplit(Contents(thread / "syscall"), ' ');
  int number = 0;
  uint64_t operation = 0;
  uint64_t timeout = 0;
  if (words.size() < 5 || !absl::SimpleAtoi(words[0], &number) ||
      !absl::SimpleHexAtoi(words[1], &info.futex) ||
      !absl::SimpleHexAtoi(words[2], &operation) ||
      !absl::SimpleHexAtoi(words[4], &timeout)) {
    return State::kOther;
  }
  if (number == SYS_nanosleep || number == SYS_clock_nanosleep) {
    return State::kSleeping;
  }
  const uint64_t command = operation & FUTEX_CMD_MASK;
  if (number != SYS_futex ||
      (command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET)) {
    return State::kOther;
  }
  if (timeout != 0) {
    info.time_left = TimeLeftInFutex(info.id, operation, timeout);
    return State::kOther;
  }
  // A join and a std::future do not flag their futexes as private.
  return (operation & FUTEX_PRIVATE_FLAG) != 0 ||
                 IsInPrivateMemory(thread, info.futex)
             ? State::kParked
             : State::kOther;
}

// Returns the value of a line of /proc/<pid>/status, or "" if it is missing.
std::string_view StatusValue(std::string_view status, std::string_view name) {
  const std::string key = absl::StrCat("\n", name, ":");
  const size_t start = status.find(key);
  if (start == std::string::npos) return "";
  status.remove_prefix(start + key.size());
  return status.substr(0, status.find('\n'));
}

pid_t TracerOf(const std::filesystem::path& process) {
  pid_t tracer = 0;
  return absl::SimpleAtoi(
             StatusValue(Contents(process / "status"), "TracerPid"), &tracer)
             ? tracer
             : 0;
}

// Returns false if the thread's status cannot be read.
bool DescribeParked(const std::filesystem::path& thread, ThreadInfo& info) {
  // A thread causes the first nine of these itself. Lockstep requests stacks
  // with SIGURG, and the C library reserves 32 and 33.
  constexpr int kNotFromOutside[] = {SIGABRT, SIGBUS, SIGFPE,  SIGILL,
                                     SIGSEGV, SIGSYS, SIGTRAP, SIGPIPE,
                                     SIGXFSZ, SIGURG, 32,      33};
  const std::string status = Contents(thread / "status");
  uint64_t caught = 0;
  if (!absl::SimpleAtoi(StatusValue(status, "voluntary_ctxt_switches"),
                        &info.sleeps) ||
      !absl::SimpleHexAtoi(StatusValue(status, "SigCgt"), &caught)) {
    return false;
  }
  for (const int signal : kNotFromOutside)
    caught &= ~(uint64_t{1} << (signal - 1));
  info.handles_signals = caught != 0;
  return true;
}

}  // namespace

std::vector<pid_t> ChildrenOf(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end;
       entry != end; entry.increment(error)) {
    pid_t pid;
    if (absl::SimpleAtoi(entry->path().filename().native(), &pid) &&
        Stat(entry->path()).Number(kParentField) == parent) {
      children.push_back(pid);
    }
  }
  return children;
}

std::optional<ProcessInfo> InfoOf(pid_t process) {
  const std::filesystem::path path = absl::StrCat("/proc/", process);
  const Stat stat(path);
  constexpr int64_t kExiting = 4;  // The kernel's PF_EXITING. Zombies have it.
  // If other threads remain, only the main thread has exited.
  if (stat.Text(kStateField).empty() ||
      ((stat.Number(kFlagsField).value_or(0) & kExiting) != 0 &&
       stat.Number(kThreadsField) <= 1)) {
    return std::nullopt;
  }
  std::string command = Contents(path / "cmdline");
  std::ranges::replace(command, '\0', ' ');
  absl::StripTrailingAsciiWhitespace(&command);
  return ProcessInfo{
      .name = stat.name(),
      .command = std::move(command),
      .group = static_cast<pid_t>(stat.Number(kGroupField).value_or(0)),
      .tracer = TracerOf(path),
      .stopped = stat.Text(kStateField) == "t",
      .variables = Contents(path / "environ")};
}

std::vector<int> OpenDescriptors() {
  std::vector<int> fds;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       entry != end; entry.increment(error)) {
    if (int fd; absl::SimpleAtoi(entry->path().filename().native(), &fd))
      fds.push_back(fd);
  }
  return fds;
}

int ThreadCount() {
  return static_cast<int>(Stat("/proc/self").Number(kThreadsField).value_or(1));
}

ThreadInfo InfoOfThread(pid_t process, pid_t thread) {
  const std::filesystem::path path =
      absl::StrCat("/proc/", process, "/task/", thread);
  const Stat stat(path);
  ThreadInfo info{.id = thread,
                  .name = stat.name(),
                  .cpu_ticks = stat.Number(kUserTimeField).value_or(0) +
                               stat.Number(kSystemTimeField).value_or(0)};
  if (stat.Text(kStateField) == "S") info.state = StateOfSleeper(path, info);
  if (info.state == ThreadInfo::State::kParked && !DescribeParked(path, info))
    info.state = ThreadInfo::State::kOther;
  return info;
}

std::vector<ThreadInfo> ThreadsOf(pid_t thread) {
  std::vector<ThreadInfo> threads;
  std::error_code error;
  for (std::filesystem::directory_iterator
           entry(absl::StrCat("/proc/", thread, "/task"), error),
       end;
       entry != end; entry.increment(error)) {
    if (int id = 0; absl::SimpleAtoi(entry->path().filename().native(), &id))
      threads.push_back(InfoOfThread(thread, id));
  }
  return error ? std::vector<ThreadInfo>() : threads;
}

bool ReadMemory(pid_t process, uint64_t address, void* to, size_t size) {
  const iovec local{to, size};
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const iovec remote{reinterpret_cast<void*>(address), size};
  return process_vm_readv(process, &local, 1, &remote, 1, 0) ==
         static_cast<ssize_t>(size);
}

absl::Duration ProcessAge() {
  const std::optional<int64_t> ticks =
      Stat("/proc/self").Number(kStartTimeField);
  timespec now;
  if (!ticks || clock_gettime(CLOCK_BOOTTIME, &now) != 0) {
    return absl::ZeroDuration();
  }
  return std::max(absl::ZeroDuration(),
                  absl::DurationFromTimespec(now) -
                      absl::Seconds(*ticks) / sysconf(_SC_CLK_TCK));
}

}  // namespace lockstep::internal::inline base
