#include "lockstep/harness/internal/supervisor/deadlock_watch.h"

#include <algorithm>
#include <cstdio>
#include <set>
#include <utility>
#include <variant>

#include "lockstep/check/internal/supervisor/deadlock.h"
#include "lockstep/harness/internal/supervisor/verdict/policy.h"
#include "lockstep/internal/base/all_ranks.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline supervisor {
namespace {

// While data is in transit between nodes, all ranks may be asleep.
constexpr absl::Duration kNetworkDelay = absl::Seconds(2);

constexpr size_t kMaxWaitsKept = 10'000;

}  // namespace

DeadlockWatch::DeadlockWatch(RankProcesses& processes, NcclWatch& nccl,
                             Backend backend)
    : processes_(processes),
      nccl_(nccl),
      uses_gpus_(UsesGpus(backend)),
      last_progress_time_(Uptime()),
      next_look_(Uptime() + StuckWatch::PauseAfter(absl::ZeroDuration())) {}

void DeadlockWatch::OnMessage(int rank, const to_supervisor::Message& message,
                              const TestRecord& record) {
  if (const auto* event = std::get_if<NcclEvent>(&message))
    nccl_.rules().Apply(rank, *event);
  // From now on, the record says whether the rank has finished.
  if (std::holds_alternative<to_supervisor::CaseFinished>(message))
    nccl_.rules().Resume(rank);
  // No call on NCCL can come before the start barrier.
  const RankRecord& own = record.ranks[rank];
  if (!std::holds_alternative<to_supervisor::EnterBarrier>(message) ||
      !own.barrier || !own.HasBegun() || own.barrier_thread == 0) {
    return;
  }
  const std::vector<int> among = own.barrier_ranks.empty()
                                     ? AllRanks(record.ranks.size())
                                     : own.barrier_ranks;
  nccl_.rules().EnterBarrier(rank, own.barrier_thread, *own.barrier, among);
}

void DeadlockWatch::OnBarrierPassed(const std::vector<int>& ranks) {
  nccl_.rules().OpenBarriers(ranks);
}

std::optional<Finding> DeadlockWatch::FindNcclHang(const TestRecord& record,
                                                   bool at_once) {
  const absl::Duration start = Uptime();
  std::vector<bool> finished;
  for (const RankRecord& rank : record.ranks) {
    // The table does not yet say which groups have lost a restarted rank.
    if (rank.restarts > 0 && !rank.HasBegun()) return std::nullopt;
    finished.push_back(rank.HasFinished());
  }
  std::optional<Finding> hang = nccl_.Look(
      [&] {
        return ReadCallTable(*processes_.table(), record)
            .value_or(CallTableSnapshot());
      },
      finished, [&](int rank) { return processes_.Threads(rank); },
      at_once ? absl::ZeroDuration() : NcclWatch::kSettlingTime);
  next_look_ =
      std::max(next_look_, Uptime() + StuckWatch::PauseAfter(Uptime() - start));
  // After a failure, the peers get their time to report.
  if (!at_once && GiveUpTime(record) != absl::InfiniteDuration())
    return std::nullopt;
  return hang;
}

absl::StatusOr<std::vector<int>> DeadlockWatch::Look(const TestRecord& record) {
  const absl::Duration start = Uptime();
  std::vector<int> stuck;
  std::string notice;
  if (std::ranges::all_of(record.ranks, &RankRecord::HasBegun) &&
      !AllFinished(record)) {
    const absl::StatusOr<std::vector<std::string>> bytes =
        processes_.table()->ReadConsistent();
    if (absl::IsDataLoss(bytes.status())) return bytes.status();
    if (bytes.ok()) {
      const CallTableSnapshot calls = ParseCalls(*bytes, record);
      stuck = FindStuck(record, calls);
      FailedWaits(calls);
      if (!AnyFailed(record) && calls.waits.size() <= kMaxWaitsKept) {
        last_waits_ = WaitRows(calls, StatesOf(record));
        if (stuck.empty())
          notice = stalls_.Look(last_waits_, calls, record, processes_);
      }
    }
  }
  const absl::Duration now = Uptime();
  if (stuck.empty()) last_progress_time_ = now;
  if (record.spans_nodes && now < last_progress_time_ + kNetworkDelay)
    stuck.clear();
  if (notice.empty()) {
    next_look_ = now + StuckWatch::PauseAfter(now - start);
  } else {
    std::fputs(notice.c_str(), stdout);
    std::fflush(stdout);
  }
  return stuck;
}

const std::vector<Row>& DeadlockWatch::FailedWaits(
    const CallTableSnapshot& calls) {
  // Ranks that waited together fail one after another. We keep the waits from
  // before the first of those failures.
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
                                          const CallTableSnapshot& calls) {
  // A death counts as progress, because it wakes ranks that have long been
  // asleep.
  const int64_t ends = std::ranges::count_if(
      record.ranks,
      [](const RankRecord& rank) { return rank.end.has_value(); });
  const std::vector<RankState> states = StatesOf(record);
  std::vector<WatchedRank> ranks(states.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    const RankRecord& rank = record.ranks[i];
    ranks[i] = {.state = states[i],
                .progress = {rank.barriers, rank.barrier.has_value(),
                             rank.HasFinished(), rank.restarts, ends}};
    ranks[i].state.may_act = IsLeaving(rank, record);
    ranks[i].has_outside_events = uses_gpus_ || rank.expects_death;
    if (rank.barrier) ranks[i].waiting.insert(rank.barrier_thread);
    if (rank.HasFinished() || rank.awaits_futures)
      ranks[i].waiting.insert(rank.pid);
  }
  for (const Wait& wait : calls.waits) {
    // The rank is done with its test, but one of its callbacks is not.
    if (wait.thread != 0 && record.ranks[wait.rank].awaits_futures)
      ranks[wait.rank].state.finished = false;
  }
  for (const FiredInjection& injection : record.injections) {
    WatchedRank& rank = ranks[injection.rank];
    rank.progress.push_back(injection.end ? 1 : 0);
    if (!injection.end && !rank.state.absent) rank.state.may_act = true;
  }
  std::vector<int> stuck = watch_.Look(calls, std::move(ranks), [&](int rank) {
    return processes_.Threads(rank);
  });
  if (!StopsForDeadlock(record, stuck)) stuck.clear();
  return stuck;
}

absl::StatusOr<CallTableSnapshot> ReadCallTable(const SharedCallTable& table,
                                                const TestRecord& record) {
  const absl::StatusOr<std::vector<std::string>> bytes = table.ReadConsistent();
  if (absl::IsDataLoss(bytes.status())) return bytes.status();
  return ParseCalls(bytes.ok() ? *bytes : table.ReadAll(), record);
}

}  // namespace lockstep::internal::inline supervisor
