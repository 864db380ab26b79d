#include "lockstep/harness/deadlock_watch.h"

#include <algorithm>
#include <map>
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

constexpr size_t kMaxWaitsKept = 10'000;

Records Parse(const std::vector<std::string>& bytes, const TestRecord& record) {
  Records calls = Records::Parse(bytes, static_cast<int>(record.ranks.size()));
  ExcuseAbsent(record, calls);
  return calls;
}

// By rank, the most of Gloo's workers that can be in checked collectives that
// cannot end yet. A group has two unless it asks for more, and then a deadlock
// that keeps more of them busy is left to the deadline.
std::map<int, int> CountStuckWorkers(const Records& calls,
                                     const TestRecord& record) {
  constexpr int kWorkers = 2;
  std::map<std::pair<int, uint64_t>, int> by_group;
  for (const Call& call : calls.open) {
    if (call.side != Side::kCollective) continue;
    // Gloo makes a reduce-scatter of several collectives.
    by_group[{call.rank, call.group}] +=
        call.signature.op.starts_with("reduce_scatter") ? kWorkers : 1;
  }
  // A call that all have made cannot end either, if one of them is gone.
  for (const auto& [id, group] : calls.groups) {
    if (std::ranges::any_of(
            group.ranks, [&](int i) { return record.ranks[i].IsAbsent(); })) {
      for (const int rank : group.ranks) by_group[{rank, id}] = kWorkers;
    }
  }
  std::map<int, int> by_rank;
  for (const auto& [key, count] : by_group)
    by_rank[key.first] += std::min(count, kWorkers);
  return by_rank;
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
    if (bytes.ok()) {
      const Records calls = Parse(*bytes, record);
      stuck = FindStuck(record, calls);
      FailedWaits(calls);
      if (!AnyFailed(record) && calls.waits.size() <= kMaxWaitsKept)
        last_waits_ = WaitRows(calls, StatesOf(record));
    }
  }
  const absl::Duration now = Uptime();
  if (stuck.empty()) last_hope_ = now;
  if (record.spans_nodes && now < last_hope_ + kNetworkDelay) stuck.clear();
  next_look_ = now + std::max(kInterval, kRestFactor * (now - start));
  return stuck;
}

const std::vector<Row>& DeadlockWatch::FailedWaits(const Records& calls) {
  // Ranks that waited together fail one after another. The picture is that from
  // before the first.
  std::set<std::pair<int, int64_t>> newly_failed;
  for (const Call& call : calls.given_up)
    newly_failed.emplace(call.rank, call.serial);
  for (const Row& row : failed_waits_)
    newly_failed.erase({row.rank, row.serial});
  if (std::ranges::any_of(last_waits_, [&](const Row& row) {
        return newly_failed.contains({row.rank, row.serial});
      })) {
    failed_waits_ = last_waits_;
  }
  return failed_waits_;
}

std::vector<int> DeadlockWatch::FindStuck(const TestRecord& record,
                                          const Records& calls) {
  std::vector<Rank> now(record.ranks.size());
  for (const Call& call : calls.last) {
    now[call.rank].progress.push_back(call.serial);
  }
  for (const auto& [rank, roles] : calls.roles) now[rank].known.roles = roles;
  for (const auto& [rank, workers] : CountStuckWorkers(calls, record))
    now[rank].known.stuck_workers = workers;
  std::vector<RankState> states = StatesOf(record);
  for (const Wait& wait : calls.waits) {
    Rank& rank = now[wait.rank];
    rank.progress.insert(rank.progress.end(), {wait.serial, wait.thread});
    rank.known.waiting.insert(wait.thread);
    if (wait.thread == 0) {
      rank.known.futures.push_back(wait.future);
    } else if (record.ranks[wait.rank].awaits_futures) {
      states[wait.rank].finished = false;  // A callback of it is not.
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
  for (size_t i = 0; i < now.size(); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (rank.barrier) now[i].known.waiting.insert(rank.barrier_thread);
    if (rank.finished || rank.awaits_futures)
      now[i].known.waiting.insert(rank.main_thread);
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
      now[i].threads.Look(crew_.Threads(rank), now[i].known);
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
