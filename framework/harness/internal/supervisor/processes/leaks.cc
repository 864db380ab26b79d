#include "lockstep/harness/internal/supervisor/processes/leaks.h"

#include <optional>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/process/reaper.h"

namespace lockstep::internal::inline processes {
namespace {

constexpr absl::Duration kTimeLimit = absl::Milliseconds(500);
constexpr size_t kMaxCommandBytes = 300;

// These are meant to outlive the process that started them, and clean up after
// it.
bool IsCleanupProcess(const ProcessInfo& process) {
  return process.name == kReaperName || process.name == "torch_shm_manag";
}

std::optional<int> RankThatStarted(const ProcessInfo& process,
                                   const std::map<int, pid_t>& ranks) {
  for (const auto& [rank, pid] : ranks) {
    if (process.group == pid) return rank;
  }
  // The process has left its rank's process group, but may still have that
  // rank's environment variables.
  for (const auto& [rank, pid] : ranks) {
    if (absl::StrContains('\0' + process.variables,
                          '\0' + absl::StrCat("RANK=", rank) + '\0'))
      return rank;
  }
  if (ranks.size() == 1) return ranks.begin()->first;
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::vector<Leak>> FindLeaks(ForkServer& server,
                                            const std::map<int, pid_t>& ranks) {
  const absl::Duration deadline = Uptime() + kTimeLimit;
  while (true) {
    LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<pid_t> pids,
                              server.Remaining());
    std::vector<Leak> leaks;
    bool any_just_ended = false;
    for (const pid_t pid : pids) {
      const std::optional<ProcessInfo> process = InfoOf(pid);
      // A process that has just ended may have left children of its own.
      any_just_ended = any_just_ended || !process;
      if (!process || IsCleanupProcess(*process)) continue;
      const std::optional<int> rank = RankThatStarted(*process, ranks);
      leaks.push_back(
          {rank,
           absl::StrCat("process ", pid, ": ",
                        CutMiddle(process->command, kMaxCommandBytes)),
           rank && process->group == ranks.at(*rank)});
    }
    if ((leaks.empty() && !any_just_ended) || Uptime() >= deadline)
      return leaks;
    absl::SleepFor(absl::Milliseconds(5));
  }
}

}  // namespace lockstep::internal::inline processes
