#include "lockstep/harness/internal/supervisor/stall_notice.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "lockstep/check/internal/supervisor/deadlock.h"
#include "lockstep/harness/internal/common/call_rows.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/monitor/supervisor/child_monitor.h"
#include "lockstep/internal/stacks/symbolize.h"

namespace lockstep::internal::inline supervisor {
namespace {

constexpr absl::Duration kStall = absl::Seconds(5);
constexpr int kMaxActiveThreads = 8;
constexpr int kMaxNotices = 3;

std::string_view ActivityOf(const ThreadInfo& thread) {
  switch (thread.state) {
    case ThreadInfo::State::kAwake:
      return "is running";
    case ThreadInfo::State::kSleeping:
      return "sleeps for a set time";
    case ThreadInfo::State::kParked:
      return "is blocked, but a signal handler could wake it";
    case ThreadInfo::State::kOther:
      return "waits with a timeout, or for something outside its process";
  }
  return "";
}

// A wait for a future names no thread, and is taken to be the main thread's.
bool MainThreadHasAKnownWait(int rank, const CallTableSnapshot& calls,
                             const TestRecord& record) {
  const RankRecord& own = record.ranks[rank];
  return (own.barrier && own.barrier_thread == own.pid) ||
         std::ranges::any_of(calls.waits, [&](const Wait& wait) {
           return wait.rank == rank &&
                  (wait.thread == own.pid || wait.thread == 0);
         });
}

std::string ActiveThreadLines(const CallTableSnapshot& calls,
                              const TestRecord& record,
                              RankProcesses& processes) {
  std::set<std::pair<int, int>> waiting;
  for (const Wait& wait : calls.waits) waiting.emplace(wait.rank, wait.thread);
  std::string text;
  int count = 0;
  for (int i = 0; i < std::ssize(record.ranks) && count < kMaxActiveThreads;
       ++i) {
    const RankRecord& rank = record.ranks[i];
    if (rank.IsAbsent()) continue;
    if (rank.barrier) waiting.emplace(i, rank.barrier_thread);
    if (rank.HasFinished() || rank.awaits_futures) waiting.emplace(i, rank.pid);
    for (const ThreadInfo& thread : processes.Threads(i)) {
      const bool is_blocked =
          thread.state == ThreadInfo::State::kParked && !thread.handles_signals;
      if (is_blocked || waiting.contains({i, thread.id}) ||
          !MayRunTheProgram(calls, i, thread.id) || ++count > kMaxActiveThreads)
        continue;
      absl::StrAppend(&text, "    rank ", i, ": thread ", thread.id, " \"",
                      thread.name, "\" ", ActivityOf(thread), "\n");
    }
  }
  if (count >= kMaxActiveThreads)
    absl::StrAppend(&text, "    (at most ", kMaxActiveThreads, " are shown)\n");
  return count == 0 ? "" : "  these threads could still end the wait:\n" + text;
}

}  // namespace

void StallWatch::SampleMainThreads(const TestRecord& record,
                                   RankProcesses& processes) {
  if (Uptime() < next_sample_) return;
  next_sample_ = Uptime() + kSampleInterval;
  blocked_.clear();
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (rank.HasFinished() || rank.IsAbsent()) continue;
    for (const ThreadInfo& thread : processes.Threads(i)) {
      if (thread.id == rank.pid && thread.state == ThreadInfo::State::kParked)
        blocked_[i] = thread.sleeps;
    }
  }
}

std::string StallWatch::Look(std::vector<Row> waits,
                             const CallTableSnapshot& calls,
                             const TestRecord& record,
                             RankProcesses& processes) {
  SampleMainThreads(record, processes);
  for (const auto& [rank, sleeps] : blocked_) {
    if (MainThreadHasAKnownWait(rank, calls, record)) continue;
    waits.push_back(RowOfBlockedThread(rank, ""));
    waits.back().serial = INT64_MIN + sleeps;
  }
  const absl::Duration now = Uptime();
  const auto before = std::exchange(due_, {});
  bool is_due = false;
  for (const Row& wait : waits) {
    const RankRecord& rank = record.ranks[wait.rank];
    if (rank.HasFinished() || rank.IsAbsent()) continue;
    const std::pair key(wait.rank,
                        wait.serial != 0 ? wait.serial : -rank.barriers);
    due_[key] = before.contains(key) ? before.at(key) : now + kStall;
    is_due = is_due || due_[key] <= now;
  }
  if (!is_due) return "";
  for (auto& [key, time] : due_) time = absl::InfiniteDuration();
  if (++notices_ > kMaxNotices) return "";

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
      ActiveThreadLines(calls, record, processes)));
}

}  // namespace lockstep::internal::inline supervisor
