#include "lockstep/harness/deadlock_watch.h"

#include <algorithm>
#include <optional>

#include "lockstep/check/deadlock.h"
#include "lockstep/harness/policy.h"
#include "lockstep/process/proc_fs.h"

namespace lockstep::internal {
namespace {

constexpr absl::Duration kInterval = absl::Milliseconds(20);
// With many ranks, looks take at most a tenth of a core.
constexpr int kRestFactor = 10;
constexpr int kReadAttempts = 5;

std::optional<Records> ReadAtRest(const Board& board, int world_size) {
  for (int i = 0; i < kReadAttempts; ++i) {
    const uint64_t version = board.version();
    if (version % 2 != 0) continue;
    std::vector<std::string> bytes = board.ReadAll();
    if (board.version() == version) return Records::Parse(bytes, world_size);
  }
  return std::nullopt;
}

bool HasBegun(const TestRecord& record) {
  return std::ranges::all_of(record.ranks, [](const RankRecord& rank) {
    return rank.barriers > 0 && rank.barrier != kStartBarrier;
  });
}

}  // namespace

DeadlockWatch::DeadlockWatch(const Board& board)
    : board_(board), next_look_(Uptime() + kInterval) {}

std::vector<int> DeadlockWatch::Look(const TestRecord& record) {
  const absl::Duration start = Uptime();
  std::vector<int> stuck;
  if (HasBegun(record) && !AllFinished(record)) {
    if (const std::optional<Records> calls =
            ReadAtRest(board_, static_cast<int>(record.ranks.size()))) {
      stuck = FindStuck(record, *calls);
    }
  }
  const absl::Duration now = Uptime();
  next_look_ = now + std::max(kInterval, kRestFactor * (now - start));
  return stuck;
}

std::vector<int> DeadlockWatch::FindStuck(const TestRecord& record,
                                          const Records& calls) {
  std::vector<Rank> now(record.ranks.size());
  for (const Call& call : calls.last) {
    now[call.rank].progress.push_back(call.serial);
  }
  for (const Call& call : calls.open) {
    if (call.side == Side::kCollective) ++now[call.rank].known.collectives;
  }
  for (const Wait& wait : calls.waits) {
    Rank& rank = now[wait.rank];
    rank.progress.insert(rank.progress.end(), {wait.serial, wait.thread});
    rank.known.futures = rank.known.futures || wait.thread == 0;
    rank.known.waiting.insert(wait.thread);
  }
  ranks_.resize(now.size());
  std::vector<RankState> states = StatesOf(record);
  for (size_t i = 0; i < now.size(); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (rank.barrier) now[i].known.waiting.insert(rank.barrier_thread);
    if (rank.finished) now[i].known.waiting.insert(rank.main_thread);
    now[i].progress.insert(
        now[i].progress.end(),
        {rank.barriers, rank.barrier.has_value(), rank.finished.has_value()});
    // What its threads did counts only if the rank stood still around the look.
    if (now[i].progress == ranks_[i].progress)
      now[i].threads = ranks_[i].threads;
    states[i].may_act = now[i].threads.may_act() || IsLeaving(rank);
    states[i].quiet = now[i].threads.quiet();
  }
  std::vector<int> stuck = StuckRanks(calls, states);
  if (StopsForDeadlock(record, stuck)) return stuck;

  for (size_t i = 0; i < now.size(); ++i) {
    const bool stood_still = now[i].progress == ranks_[i].progress;
    if (stood_still && !now[i].known.waiting.empty()) {
      now[i].threads.Look(ThreadsOf(record.ranks[i].main_thread), now[i].known,
                          calls.pool_threads);
    }
  }
  ranks_ = std::move(now);
  return {};
}

Records ReadBoard(const Board& board, int world_size) {
  std::optional<Records> records = ReadAtRest(board, world_size);
  return records ? *std::move(records)
                 : Records::Parse(board.ReadAll(), world_size);
}

}  // namespace lockstep::internal
