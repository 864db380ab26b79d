#include "lockstep/harness/internal/supervisor/stall_notice.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "lockstep/harness/internal/common/call_rows.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/monitor/supervisor/child_monitor.h"
#include "lockstep/internal/stacks/symbolize.h"

namespace lockstep::internal::inline supervisor {
namespace {

constexpr absl::Duration kStall = absl::Seconds(5);
constexpr int kMaxActiveThreads = 8;

std::string_view ActivityOf(const ThreadInfo& thread) {
  switch (thread.state) {
    case ThreadInfo::State::kAwake:
      return "is running";
    case ThreadInfo::State::kSleeping:
      return "sleeps for a set time";
    case ThreadInfo::State::kParked:
      return thread.handles_signals
                 ? "is blocked, but a signal handler could wake it"
                 : "is blocked, but may yet be woken";
    case ThreadInfo::State::kOther:
      return "waits with a timeout, or for something outside its process";
  }
  return "";
}

std::string ActiveThreadLines(const StuckWatch& watch, int world_size) {
  std::string text;
  int count = 0;
  for (int rank = 0; rank < world_size; ++rank) {
    for (const ThreadInfo& thread : watch.ActiveThreadsOf(rank)) {
      if (++count > kMaxActiveThreads) continue;
      absl::StrAppend(&text, "    rank ", rank, ": thread ", thread.id, " \"",
                      thread.name, "\" ", ActivityOf(thread), "\n");
    }
  }
  if (count > kMaxActiveThreads)
    absl::StrAppend(&text, "    and ", count - kMaxActiveThreads, " more\n");
  return count == 0 ? "" : "  these threads could still end the wait:\n" + text;
}

}  // namespace

std::optional<std::string> StallNotice(const std::vector<Row>& waits,
                                       const StuckWatch& watch,
                                       const std::vector<RankState>& ranks) {
  if (std::ranges::none_of(waits, [&](const Row& wait) {
        return !ranks[wait.rank].finished &&
               Uptime() >= watch.LastProgressOf(wait.rank) + kStall;
      })) {
    return std::nullopt;
  }
  std::set<std::string> stacks;
  for (const Row& wait : waits) {
    if (!wait.raw_stack.empty()) stacks.insert(wait.raw_stack);
  }
  return Printable(absl::StrCat(
      "Note: a rank has waited for ", absl::FormatDuration(kStall),
      ". Lockstep cannot tell whether that is a deadlock, so the test goes "
      "on.\n",
      PrefixLines(FormatCallRows(waits, Symbolize(stacks, kSymbolizeLimit)),
                  "  "),
      ActiveThreadLines(watch, static_cast<int>(ranks.size()))));
}

}  // namespace lockstep::internal::inline supervisor
