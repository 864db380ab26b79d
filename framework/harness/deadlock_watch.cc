#include "lockstep/harness/deadlock_watch.h"

#include <algorithm>
#include <set>
#include <utility>

#include "lockstep/check/deadlock.h"
#include "lockstep/harness/policy.h"
#include "lockstep/process/proc_fs.h"

namespace lockstep::internal {
namespace {

constexpr absl::Duration kInterval = absl::Milliseconds(20);
// With many ranks, looks take at most a tenth of a core.
constexpr int kRestFactor = 10;
// While data is on its way between nodes, all ranks may be at rest.
constexpr absl::Duration kNetworkDelay = absl::Seconds(2);

Records Parse(const std::vector<std::string>& bytes, const TestRecord& record) {
  Records calls = Records::Parse(bytes, static_cast<int>(record.ranks.size()));
  ExcuseAbsent(record, calls);
  return calls;
}

}  // namespace

DeadlockWatch::DeadlockWatch(Crew& crew)
    : crew_(crew), last_hope_(Uptime()), next_look_(Uptime() + kInterval) {}

absl::StatusOr<std::vector<int>> DeadlockWatch::Look(const TestRecord& record) {
  const absl::Duration start = Uptime();
  std::vector<int> stuck;
  if (std::ranges::all_of(record.ranks, &RankRecord::HasBegun) &&
      !AllFinished(record)) {
    const absl::StatusOr<std::vector<std::string>> bytes =
        crew_.board()->ReadAtRest();
    if (absl::IsDataLoss(bytes.status())) return bytes.status();
    if (bytes.ok()) stuck = FindStuck(record, Parse(*bytes, record));
  }
  const absl::Duration now = Uptime();
  if (stuck.empty()) last_hope_ = now;
  if (record.spans_nodes && now < last_hope_ + kNetworkDelay) stuck.clear();
  next_look_ = now + std::max(kInterval, kRestFactor * (now - start));
  return stuck;
}

std::vector<int> DeadlockWatch::FindStuck(const TestRecord& record,
                                          Records calls) {
  std::vector<Rank> now(record.ranks.size());
  for (const Call& call : calls.last) {
    now[call.rank].progress.push_back(call.serial);
  }
  std::set<std::pair<int, int64_t>> open;
  for (const Call& call : calls.open) {
    open.emplace(call.rank, call.serial);
    if (call.side == Side::kCollective) ++now[call.rank].known.collectives;
  }
  for (const Wait& wait : calls.waits) {
    Rank& rank = now[wait.rank];
    rank.progress.insert(rank.progress.end(), {wait.serial, wait.thread});
    rank.known.futures = rank.known.futures || wait.thread == 0;
    rank.known.waiting.insert(wait.thread);
    // A call that all have made keeps Gloo busy too, if one of them is gone.
    if (wait.thread == 0 && record.AnyAbsent() &&
        !open.contains({wait.rank, wait.serial})) {
      ++rank.known.collectives;
    }
  }
  std::set<int> paused;
  for (const Happening& happening : record.happenings) {
    now[happening.rank].progress.push_back(happening.end ? 1 : 0);
    if (!happening.end) paused.insert(happening.rank);
  }
  // A death wakes ranks that have long been at rest.
  const int64_t ends = std::ranges::count_if(
      record.ranks,
      [](const RankRecord& rank) { return rank.end.has_value(); });
  ranks_.resize(now.size());
  std::vector<RankState> states = StatesOf(record);
  for (size_t i = 0; i < now.size(); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (rank.barrier) now[i].known.waiting.insert(rank.barrier_thread);
    if (rank.finished) now[i].known.waiting.insert(rank.main_thread);
    now[i].progress.insert(now[i].progress.end(),
                           {rank.barriers, rank.barrier.has_value(),
                            rank.finished.has_value(), ends});
    // What its threads did counts only if the rank stood still around the look.
    if (now[i].progress == ranks_[i].progress)
      now[i].threads = ranks_[i].threads;
    const bool acts =
        now[i].threads.may_act() || paused.contains(static_cast<int>(i));
    states[i].may_act = (acts && !rank.IsAbsent()) || IsLeaving(rank, record);
    states[i].quiet = now[i].threads.quiet() || rank.IsAbsent();
  }
  std::vector<int> stuck = StuckRanks(calls, states);
  if (!StopsForDeadlock(record, stuck)) stuck.clear();
  // Across nodes, it must still hold after kNetworkDelay.
  if (!stuck.empty() && !record.spans_nodes) return stuck;

  for (size_t i = 0; i < now.size(); ++i) {
    const bool stood_still = now[i].progress == ranks_[i].progress;
    if (stood_still && !now[i].known.waiting.empty()) {
      const int rank = static_cast<int>(i);
      now[i].threads.Look(crew_.Threads(rank), now[i].known,
                          calls.pool_threads[rank]);
    }
  }
  ranks_ = std::move(now);
  return stuck;
}

absl::StatusOr<Records> ReadBoard(const Board& board,
                                  const TestRecord& record) {
  const absl::StatusOr<std::vector<std::string>> bytes = board.ReadAtRest();
  if (absl::IsDataLoss(bytes.status())) return bytes.status();
  return Parse(bytes.ok() ? *bytes : board.ReadAll(), record);
}

}  // namespace lockstep::internal
