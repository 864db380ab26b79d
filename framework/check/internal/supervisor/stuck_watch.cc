#include "lockstep/check/internal/supervisor/stuck_watch.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

namespace lockstep::internal::inline check {
namespace {

// A rank in no known wait is nearly always at work, so it is sampled less
// often.
constexpr int kLooksPerSample = 3;

// Returns, for each rank, how many of Gloo's worker threads can at most be in
// checked collectives that cannot end yet. A group has two workers by default.
// If it has more, a deadlock that occupies them is found only by the test's
// timeout.
std::map<int, int> CountStuckWorkers(const CallTableSnapshot& calls) {
  constexpr int kWorkers = 2;
  std::map<std::pair<int, uint64_t>, int> by_group;
  for (const Call& call : calls.open) {
    if (call.side != Side::kCollective) continue;
    // Gloo makes a collective for each tensor in a reduce-scatter's lists.
    const std::string& op = call.signature.op;
    const bool several =
        op == "reduce_scatter" || op == "reduce_scatter_single_coalesced";
    by_group[{call.rank, call.group}] += several ? kWorkers : 1;
  }
  // A call that all members have made cannot end either if one of them is gone.
  for (const auto& [id, group] : calls.groups) {
    if (group.lost.empty()) continue;
    for (const int rank : group.ranks) by_group[{rank, id}] = kWorkers;
  }
  std::map<int, int> by_rank;
  for (const auto& [key, count] : by_group)
    by_rank[key.first] += std::min(count, kWorkers);
  return by_rank;
}

}  // namespace

absl::Duration StuckWatch::PauseAfter(absl::Duration last_look) {
  // With many ranks, looks take at most a tenth of a core.
  return std::max(absl::Milliseconds(20), 10 * last_look);
}

std::vector<int> StuckWatch::Look(
    const CallTableSnapshot& calls, std::vector<WatchedRank> ranks,
    absl::FunctionRef<std::vector<ThreadInfo>(int rank)> threads_of) {
  std::vector<KnownThreads> known(ranks.size());
  for (const auto& [rank, roles] : calls.roles) known[rank].roles = roles;
  for (const auto& [rank, workers] : CountStuckWorkers(calls))
    known[rank].stuck_workers = workers;
  for (const Call& call : calls.last)
    ranks[call.rank].progress.push_back(call.serial);
  for (const Wait& wait : calls.waits) {
    WatchedRank& rank = ranks[wait.rank];
    rank.progress.insert(rank.progress.end(), {wait.serial, wait.thread});
    rank.waiting.insert(wait.thread);
    if (wait.thread == 0) known[wait.rank].futures.push_back(wait.future);
  }

  ranks_.resize(ranks.size());
  std::vector<RankState> states;
  for (int i = 0; i < std::ssize(ranks); ++i) {
    Rank& seen = ranks_[i];
    const bool no_progress = ranks[i].progress == seen.progress;
    if (!no_progress) seen = {.progress = std::move(ranks[i].progress)};
    // A sample of the threads is valid only if the rank made no progress before
    // and after it. So the sample taken now is first used in the next look.
    RankState& state = states.emplace_back(std::move(ranks[i].state));
    const bool waits = !ranks[i].waiting.empty();
    state.may_act = state.may_act || (seen.threads.may_act() && !state.absent);
    state.quiet =
        (seen.threads.quiet() && (waits || !state.may_act)) || state.absent;
    known[i].waiting = std::move(ranks[i].waiting);
    known[i].has_outside_events = ranks[i].has_outside_events;
    if (no_progress && (waits || ++seen.looks % kLooksPerSample == 0))
      seen.threads.Look(threads_of(i), known[i]);
  }
  return StuckRanks(calls, states);
}

}  // namespace lockstep::internal::inline check
