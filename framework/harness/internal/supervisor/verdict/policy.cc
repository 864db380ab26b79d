#include "lockstep/harness/internal/supervisor/verdict/policy.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline verdict {
namespace {

constexpr absl::Duration kNever = absl::InfiniteDuration();

bool IsRunning(const RankRecord& rank) {
  // A callback of a rank that awaits its futures may yet come to a barrier.
  return !rank.HasFinished() && (!rank.awaits_futures || rank.barrier) &&
         !rank.end && !rank.error && !rank.IsAbsent();
}

bool IsWaiting(const RankRecord& rank) {
  return rank.barrier && IsRunning(rank);
}

// Returns when the rank ended in a way that fails the test, or kNever.
absl::Duration DeathTime(const RankRecord& rank) {
  if (rank.error) return rank.error->time;
  if (!rank.end || rank.EndedInOrder() || rank.IsAbsent()) return kNever;
  return rank.end->time;
}

bool HasLeftTheBody(const RankRecord& rank) {
  return rank.first_fatal || rank.skip;
}

bool CannotPass(const TestRecord& record) {
  return AnyFailed(record) ||
         std::ranges::any_of(record.ranks, [](const RankRecord& rank) {
           return rank.skip.has_value();
         });
}

// Returns whether all ranks that still run wait at a barrier that cannot be
// passed.
bool StuckAtBarrier(const TestRecord& record) {
  bool any = false;
  for (const RankRecord& rank : record.ranks) {
    if (IsRunning(rank) && !rank.barrier) return false;
    any = any || IsRunning(rank);
  }
  return any && !PassBarrier(record);
}

// Returns `first`, the ranks that it waits for, those that they wait for, and
// so on. Returns nothing if one of them is not at a barrier, and so may yet
// come.
std::optional<std::set<int>> AllAwaited(const TestRecord& record, int first) {
  std::set<int> found = {first};
  std::vector<int> open = {first};
  const auto add = [&](int rank) {
    if (!record.ranks[rank].IsAbsent() && found.insert(rank).second)
      open.push_back(rank);
  };
  while (!open.empty()) {
    const RankRecord& rank = record.ranks[open.back()];
    open.pop_back();
    if (!IsWaiting(rank)) return std::nullopt;
    std::ranges::for_each(rank.barrier_ranks, add);
    if (rank.barrier_ranks.empty() && found.size() < record.ranks.size()) {
      for (int i = 0; i < std::ssize(record.ranks); ++i) add(i);
    }
  }
  return found;
}

// Returns the absent ranks whose payloads `rank` is waiting for.
std::vector<int> AbsentFromExchange(const TestRecord& record,
                                    const RankRecord& rank) {
  std::vector<int> absent;
  for (int i = 0; rank.barrier_has_payload && i < std::ssize(record.ranks);
       ++i) {
    if (record.ranks[i].IsAbsent() &&
        (rank.barrier_ranks.empty() ||
         std::ranges::binary_search(rank.barrier_ranks, i))) {
      absent.push_back(i);
    }
  }
  return absent;
}

// Decides what to tell `ranks`, which wait only for each other. Returns nothing
// if they must keep waiting.
std::optional<Release> DecideRelease(const TestRecord& record,
                                     const std::set<int>& ranks) {
  std::map<std::string, std::vector<int>> ranks_by_call;
  std::set<StepKind> step_kinds;
  bool any_left_early = false;
  for (const int i : ranks) {
    const RankRecord& rank = record.ranks[i];
    const std::vector<int>& among = rank.barrier_ranks;
    ranks_by_call[*rank.barrier +
                  (among.empty() ? "" : " among " + NameRanks(among))]
        .push_back(i);
    step_kinds.insert(rank.step_kind);
    any_left_early = any_left_early || HasLeftTheBody(rank);
  }
  // The teardown of a rank that left its test early must not pair with a
  // barrier in a peer's test body.
  if (any_left_early && (step_kinds.size() > 1 || ranks_by_call.size() > 1)) {
    return std::nullopt;
  }
  Release release{.ranks = {ranks.begin(), ranks.end()}};
  const RankRecord& first = record.ranks[release.ranks[0]];
  if (ranks_by_call.size() > 1) {
    release.mistake = "all ranks must make the same call here, but " +
                      NameRanksByKey(ranks_by_call, "called");
  } else if (const std::vector<int> absent = AbsentFromExchange(record, first);
             !absent.empty()) {
    release.mistake =
        *first.barrier + " cannot do without " + NameRanks(absent) +
        ", dead or frozen by now. Name the survivors, as in {0, 2}";
  }
  return release;
}

bool MayLeaveEarly(const RankRecord& rank, const TestRecord& record) {
  return rank.HasFinished() && (rank.skip || record.LostAProcess());
}

}  // namespace

std::optional<Release> PassBarrier(const TestRecord& record) {
  // The smallest set goes first, because the ranks that wait for it may have
  // done nothing wrong.
  std::set<std::vector<int>> tried;
  std::optional<Release> release;
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (!IsWaiting(rank) || !tried.insert(rank.barrier_ranks).second) continue;
    const std::optional<std::set<int>> awaited = AllAwaited(record, i);
    if (!awaited || (release && release->ranks.size() <= awaited->size())) {
      continue;
    }
    if (auto settled = DecideRelease(record, *awaited))
      release = std::move(settled);
  }
  return release;
}

bool WereDisturbedWhileWaiting(const TestRecord& record) {
  if (record.has_begun || record.CutShort()) return false;
  bool disturbed = record.error.has_value();
  for (const RankRecord& rank : record.ranks) {
    if (rank.fatal_signal) return false;
    const bool killed =
        rank.end && rank.end->status.signal != 0 && !record.WasStopped(rank);
    disturbed = disturbed || killed || rank.error;
    for (const RankFailure& failure : rank.failures) {
      if (failure.finding.kind != Kind::kException) return false;
      disturbed = disturbed || failure.timing.time < record.start_time;
    }
  }
  return disturbed;
}

bool AllFinished(const TestRecord& record) {
  return std::ranges::all_of(record.ranks, [](const RankRecord& rank) {
    return rank.HasFinished() || rank.IsAbsent();
  });
}

std::vector<int> DoneWithFutures(const TestRecord& record,
                                 const CallTableSnapshot& calls,
                                 absl::Duration now) {
  const std::set<int> busy = RanksWithCallbacksToRun(calls, StatesOf(record));
  const bool calls_may_come =
      !busy.empty() || std::ranges::any_of(record.ranks, IsRunning);
  std::set<int> awaiting_live;  // Ranks whose futures wait for a live peer.
  std::set<int>
      awaiting_absent;  // Ranks whose futures wait for an absent peer.
  for (const Wait& wait : calls.waits) {
    const auto group = calls.groups.find(wait.group);
    if (wait.thread != 0 || group == calls.groups.end()) continue;
    (group->second.lost.empty() ? awaiting_live : awaiting_absent)
        .insert(wait.rank);
  }

  std::vector<int> done;
  for (int i = 0; i < std::ssize(record.ranks); ++i) {
    const RankRecord& rank = record.ranks[i];
    if (!rank.awaits_futures) continue;
    // The backend may be about to report a peer's death, or may never do so.
    const bool waits = busy.contains(i) ||
                       (awaiting_live.contains(i) && calls_may_come) ||
                       (awaiting_absent.contains(i) &&
                        now < *rank.awaits_futures + kGracePeriod);
    if (!waits || !rank.failures.empty() || rank.skip) done.push_back(i);
  }
  return done;
}

bool AnyFailed(const TestRecord& record) {
  return std::ranges::any_of(record.ranks, [](const RankRecord& rank) {
    return !rank.failures.empty() || DeathTime(rank) != kNever;
  });
}

bool MustTearDown(const TestRecord& record, absl::Duration now) {
  return AllFinished(record) ||
         std::ranges::any_of(record.ranks, [&](const RankRecord& rank) {
           return rank.stage >= RankStage::kTearingDown ||
                  EarlyExitTime(rank, record) <= now;
         });
}

bool FitForAnotherCase(const TestRecord& record) {
  const bool skipped_alike =
      std::ranges::all_of(record.ranks, [&](const RankRecord& rank) {
        return rank.skip.has_value() == record.ranks[0].skip.has_value();
      });
  const bool groups_in_order =
      std::ranges::none_of(record.calls.groups, [](const auto& entry) {
        const GroupState& group = entry.second;
        return group.had_failed_call || group.broken ||
               (group.closed && group.name == "world");
      });
  const bool ranks_in_order =
      std::ranges::none_of(record.ranks, [](const RankRecord& rank) {
        return rank.set_up_used_case_state || rank.end || rank.fatal_signal;
      });
  return record.AllAt(RankStage::kCaseFinished) && ranks_in_order &&
         !record.error && !record.nccl_hang && !AnyFailed(record) &&
         skipped_alike && groups_in_order && record.calls.open.empty() &&
         record.calls.waits.empty();
}

absl::Duration GiveUpTime(const TestRecord& record) {
  if (CannotPass(record) && StuckAtBarrier(record)) {
    return absl::ZeroDuration();
  }

  const bool any_running = std::ranges::any_of(record.ranks, IsRunning);
  // If all ranks have failed fatally, they may tear down until the first is
  // done.
  const bool any_not_failed =
      std::ranges::any_of(record.ranks, [](const RankRecord& rank) {
        return IsRunning(rank) && !rank.first_fatal;
      });
  absl::Duration first_loss = kNever;
  absl::Duration last_event = -kNever;
  for (const RankRecord& rank : record.ranks) {
    const absl::Duration fatal = rank.first_fatal.value_or(kNever);
    const absl::Duration finished =
        rank.HasFinished() ? rank.finish_time : kNever;
    first_loss =
        std::min({first_loss, DeathTime(rank), any_not_failed ? fatal : kNever,
                  any_running && !rank.failures.empty() ? finished : kNever});
    for (const absl::Duration time : {DeathTime(rank), fatal, finished}) {
      if (time != kNever) last_event = std::max(last_event, time);
    }
  }
  if (first_loss == kNever) return kNever;
  return std::min(last_event + kGracePeriod, first_loss + kLongestGrace);
}

bool IsLeaving(const RankRecord& rank, const TestRecord& record) {
  if (rank.IsAbsent()) return rank.absence == Absence::kKilled && !rank.end;
  return rank.end || rank.error || rank.fatal_signal ||
         rank.stage == RankStage::kExiting || MayLeaveEarly(rank, record);
}

bool StopsForDeadlock(const TestRecord& record, const std::vector<int>& stuck) {
  if (stuck.empty()) return false;
  const bool all_stuck = std::ranges::count_if(record.ranks, IsRunning) ==
                         std::ranges::count_if(stuck, [&](int rank) {
                           return IsRunning(record.ranks[rank]);
                         });
  if (!record.LostAProcess()) return all_stuck || !CannotPass(record);
  return all_stuck &&
         std::ranges::none_of(record.ranks, [&](const RankRecord& rank) {
           return !rank.end && IsLeaving(rank, record);
         });
}

absl::Duration EarlyExitTime(const RankRecord& rank, const TestRecord& record) {
  if (rank.stage == RankStage::kExiting || !MayLeaveEarly(rank, record))
    return kNever;
  return rank.finish_time + kGracePeriod;
}

absl::Duration LostLinkTime(const RankRecord& rank) {
  // A dying process closes its descriptors shortly before it can be reaped.
  if (!IsRunning(rank)) return kNever;
  return rank.hung_up.value_or(kNever) + absl::Seconds(3);
}

absl::Duration ProcessAllowance(int world_size, Backend backend, bool spawn) {
  // A CUDA context and an NCCL communicator take seconds each.
  return absl::Seconds(UsesGpus(backend) ? 60 : 3) +
         world_size * (spawn ? absl::Seconds(1) : absl::Milliseconds(50));
}

absl::Duration LatestDeadline(absl::Duration now, absl::Duration kill_time) {
  return kill_time - std::clamp((kill_time - now) / 3, absl::Milliseconds(500),
                                absl::Seconds(5));
}

}  // namespace lockstep::internal::inline verdict
