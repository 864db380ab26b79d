#include "lockstep/check/internal/supervisor/deadlock.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/check/internal/common/mismatch.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline check {
namespace {

// One wait of a rank, and the ranks that it needs in order to end.
struct Need {
  int rank = 0;
  const Call* call = nullptr;  // Null if the call is no longer in the table.
  bool at_barrier = false;
  bool of_future = false;
  // The thread, or the address of the future. One that waits for a batch has a
  // Need for each call.
  uint64_t waiter = 0;
  std::vector<int> missing;
  bool one_will_do = false;
  bool may_end_anyway = false;
  bool never_ends = false;
};

class Needs {
 public:
  Needs(const CallTableSnapshot& snapshot, const std::vector<RankState>& ranks)
      : snapshot_(snapshot), ranks_(ranks) {
    for (const Call& call : snapshot.open) {
      by_serial_[{call.rank, call.serial}] = &call;
      if (call.side == Side::kCollective) {
        present_[{call.group, call.number}].insert(call.rank);
      } else {
        posted_.insert({call.group, call.tag, call.side, call.rank, call.peer});
      }
    }
  }

  std::vector<Need> All() const {
    std::vector<Need> needs;
    needs.reserve(snapshot_.waits.size());
    for (const Wait& wait : snapshot_.waits) {
      Need& need = needs.emplace_back(OfWait(wait));
      need.of_future = wait.thread == 0;
      need.waiter = need.of_future ? wait.future.begin : wait.thread;
    }
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (!ranks_[rank].barrier.empty()) needs.push_back(OfBarrier(rank));
    }
    return needs;
  }

 private:
  Need OfWait(const Wait& wait) const {
    const auto found = by_serial_.find({wait.rank, wait.serial});
    if (found == by_serial_.end()) return OfMatchedCall(wait);
    const Call& call = *found->second;
    const GroupState& group = snapshot_.groups.at(call.group);
    Need need{.rank = wait.rank,
              .call = &call,
              .one_will_do = call.side == Side::kReceive,
              .never_ends = group.broken};
    std::vector<int> working = {call.rank};
    bool answered = false;
    for (const int rank : group.ranks) {
      if (call.side == Side::kCollective) {
        (present_.at({call.group, call.number}).contains(rank) ? working
                                                               : need.missing)
            .push_back(rank);
      } else if (call.peer == kAnyRank || call.peer == rank) {
        answered = answered || Answers(rank, call);
        if (call.peer == rank || rank != call.rank)
          need.missing.push_back(rank);
      }
    }
    if (answered) need.missing.clear();
    // A broadcast may complete before all members have called it, and an error
    // may be about to arrive. In those cases the wait is stuck only once the
    // ranks have been idle for a while.
    const bool sure =
        (call.needs_peers && !group.had_failed_call && !group.closed) ||
        std::ranges::all_of(working,
                            [&](int rank) { return ranks_[rank].quiet; });
    const bool unseen = std::ranges::any_of(
        need.missing, [&](int rank) { return !group.joined.contains(rank); });
    need.may_end_anyway = wait.timed || answered || !sure || unseen;
    return need;
  }

  // Handles a wait for a call that all peers have made. It can still be stuck
  // if one of them died or froze in the middle.
  Need OfMatchedCall(const Wait& wait) const {
    Need need{.rank = wait.rank, .may_end_anyway = true};
    const auto group = snapshot_.groups.find(wait.group);
    if (group == snapshot_.groups.end()) return need;
    bool all_quiet = true;
    for (const int rank : group->second.ranks) {
      all_quiet = all_quiet && ranks_[rank].quiet;
      if (group->second.lost.contains(rank) &&
          (wait.peer == kAnyRank || wait.peer == rank))
        need.missing.push_back(rank);
    }
    for (const Call& call : snapshot_.last) {
      if (call.rank == wait.rank && call.serial == wait.serial)
        need.call = &call;
    }
    need.may_end_anyway = wait.timed || need.missing.empty() || !all_quiet;
    return need;
  }

  // Whether `rank` has posted the counterpart of `call`. While a receive from
  // any rank is unmatched, both calls of such a pair stay in the table.
  bool Answers(int rank, const Call& call) const {
    const auto posted = [&](Side side, int peer) {
      return posted_.contains({call.group, call.tag, side, rank, peer});
    };
    if (call.side == Side::kReceive) return posted(Side::kSend, call.rank);
    return posted(Side::kReceive, call.rank) ||
           posted(Side::kReceive, kAnyRank);
  }

  Need OfBarrier(int rank) const {
    const std::vector<int>& among = ranks_[rank].barrier_ranks;
    Need need{.rank = rank, .at_barrier = true};
    for (int peer = 0; peer < std::ssize(ranks_); ++peer) {
      const bool awaited =
          !ranks_[peer].absent &&
          (among.empty() || std::ranges::binary_search(among, peer));
      if (awaited && (ranks_[peer].barrier.empty() ||
                      ranks_[peer].barrier_ranks != among)) {
        need.missing.push_back(peer);
      }
    }
    return need;
  }

  const CallTableSnapshot& snapshot_;
  const std::vector<RankState>& ranks_;
  std::map<std::pair<int, int64_t>, const Call*> by_serial_;
  // The ranks that have made each collective, by its group and number.
  std::map<std::pair<uint64_t, int64_t>, std::set<int>> present_;
  // The group, tag, side, rank and peer of each unmatched send and receive.
  std::set<std::tuple<uint64_t, int, Side, int, int>> posted_;
};

bool CanBeMet(const Need& need, const std::vector<bool>& free) {
  if (need.never_ends) return false;
  const auto is_free = [&](int rank) { return free[rank]; };
  return need.may_end_anyway ||
         (need.one_will_do ? std::ranges::any_of(need.missing, is_free)
                           : std::ranges::all_of(need.missing, is_free));
}

Row RowOfNeed(const Need& need, const CallTableSnapshot& snapshot,
              const RankState& state) {
  Row row{.rank = need.rank, .arguments = "at an earlier call"};
  if (need.at_barrier) {
    row.arguments = "at " + state.barrier;
    if (state.stacks.contains(state.barrier_thread))
      row.raw_stack = state.stacks.at(state.barrier_thread);
  } else if (need.call != nullptr) {
    row.arguments = absl::StrCat(
        "at ", CallText(*need.call), " (",
        PlaceOf(*need.call, snapshot.groups.at(need.call->group)), ")");
    row.raw_stack = snapshot.StackOf(*need.call);
    row.serial = need.call->serial;
  }
  row.action =
      absl::StrCat("waiting for ",
                   need.one_will_do && need.missing.size() > 1 ? "one of " : "",
                   need.missing.empty() ? "a peer" : NameRanks(need.missing));
  return row;
}

// Describes a send and a receive that would match if their tags or groups were
// the same. Returns "" if there are none.
std::string NearMiss(const CallTableSnapshot& snapshot) {
  constexpr size_t kMaxCompared = 1000;
  if (snapshot.open.size() > kMaxCompared) return "";
  for (const Call& send : snapshot.open) {
    for (const Call& receive : snapshot.open) {
      if (send.side != Side::kSend || receive.side != Side::kReceive ||
          send.peer != receive.rank ||
          (receive.peer != send.rank && receive.peer != kAnyRank)) {
        continue;
      }
      if (send.group != receive.group) {
        return absl::StrCat("rank ", send.rank,
                            " sends in one group, and rank ", receive.rank,
                            " receives in another");
      }
      if (send.tag != receive.tag && !send.signature.ignored_tag) {
        return absl::StrCat("rank ", send.rank, " sends with tag ", send.tag,
                            ", and rank ", receive.rank, " receives with tag ",
                            receive.tag);
      }
    }
  }
  return "";
}

ThreadRole RoleIn(const CallTableSnapshot& snapshot, int rank, int thread) {
  const auto roles = snapshot.roles.find(rank);
  return roles != snapshot.roles.end() && roles->second.contains(thread)
             ? roles->second.at(thread)
             : ThreadRole::kProgram;
}

// Adds a row for each thread of a stuck rank that is in no known wait.
void AddBlockedThreads(const CallTableSnapshot& snapshot, int rank,
                       const RankState& state, std::vector<Row>& rows) {
  // Such a rank is stuck only in a callback, whose wait has a row.
  if (state.finished) return;
  std::map<int, std::string> blocked = state.stacks;
  blocked.erase(state.barrier_thread);
  for (const Wait& wait : snapshot.waits) {
    if (wait.rank == rank) blocked.erase(wait.thread);
  }
  std::erase_if(blocked, [&](const auto& entry) {
    const ThreadRole role = RoleIn(snapshot, rank, entry.first);
    return role != ThreadRole::kProgram && role != ThreadRole::kCallback;
  });
  if (blocked.empty() && std::ranges::count(rows, rank, &Row::rank) == 0)
    blocked[0] = "";
  for (const auto& [thread, stack] : blocked)
    rows.push_back(RowOfBlockedThread(rank, stack));
}

}  // namespace

bool MayRunTheProgram(const CallTableSnapshot& snapshot, int rank, int thread) {
  const ThreadRole role = RoleIn(snapshot, rank, thread);
  return role == ThreadRole::kProgram || role == ThreadRole::kTaskPool ||
         role == ThreadRole::kCallback;
}

std::vector<int> StuckRanks(const CallTableSnapshot& snapshot,
                            const std::vector<RankState>& ranks) {
  const std::vector<Need> needs = Needs(snapshot, ranks).All();
  std::vector<bool> free;
  free.reserve(ranks.size());
  for (const RankState& rank : ranks) free.push_back(rank.may_act);
  std::map<std::pair<int, uint64_t>, std::vector<const Need*>> by_waiter;
  for (const Need& need : needs)
    by_waiter[{need.rank, need.waiter}].push_back(&need);
  const auto can_be_met = [&](const Need* need) {
    return CanBeMet(*need, free);
  };
  for (bool changed = true; changed;) {
    changed = false;
    for (const auto& [waiter, all] : by_waiter) {
      if (!free[waiter.first] && std::ranges::all_of(all, can_be_met))
        free[waiter.first] = changed = true;
    }
  }
  std::vector<int> stuck;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (!free[rank] && !ranks[rank].finished) stuck.push_back(rank);
  }
  return stuck;
}

std::set<int> RanksWithCallbacksToRun(const CallTableSnapshot& snapshot,
                                      const std::vector<RankState>& ranks) {
  std::set<int> found;
  for (const Need& need : Needs(snapshot, ranks).All()) {
    if (need.of_future && need.missing.empty() && !need.never_ends)
      found.insert(need.rank);
  }
  for (const auto& [rank, roles] : snapshot.roles) {
    for (const auto& [thread, role] : roles) {
      if (role == ThreadRole::kCallback) found.insert(rank);
    }
  }
  std::erase_if(found, [&](int rank) { return ranks[rank].absent; });
  return found;
}

std::vector<Row> WaitRows(const CallTableSnapshot& snapshot,
                          const std::vector<RankState>& ranks) {
  std::vector<Row> rows;
  std::set<int> awaited;
  for (const Need& need : Needs(snapshot, ranks).All()) {
    if (need.missing.empty() && (need.may_end_anyway || need.at_barrier)) {
      continue;
    }
    rows.push_back(RowOfNeed(need, snapshot, ranks[need.rank]));
    awaited.insert(need.missing.begin(), need.missing.end());
  }
  for (const int rank : awaited) {
    if (ranks[rank].finished) {
      rows.push_back({.rank = rank, .action = ranks[rank].status_text});
    }
  }
  std::ranges::stable_sort(rows, {}, &Row::rank);
  return rows;
}

Row RowOfBlockedThread(int rank, const std::string& raw_stack) {
  return {rank, "blocked", "on a lock, a condition, a join or a future",
          raw_stack};
}

Finding DescribeDeadlock(const CallTableSnapshot& snapshot,
                         const std::vector<RankState>& ranks,
                         const std::vector<int>& stuck) {
  Finding finding{.kind = Kind::kDeadlock,
                  .sentence = absl::StrCat(
                      NameRanks(stuck), stuck.size() == 1 ? " waits" : " wait",
                      " for what can no longer happen"),
                  .whole_sentence = true,
                  .rows = WaitRows(snapshot, ranks)};
  for (const int rank : stuck)
    AddBlockedThreads(snapshot, rank, ranks[rank], finding.rows);
  std::ranges::stable_sort(finding.rows, {}, &Row::rank);
  if (std::string hint = NearMiss(snapshot); !hint.empty()) {
    finding.notes.push_back(std::move(hint));
  }
  if (std::ranges::any_of(Needs(snapshot, ranks).All(), [](const Need& need) {
        return need.of_future && need.call != nullptr &&
               need.call->on_nccl_on_cpu;
      })) {
    finding.notes.emplace_back(
        "on NCCL a future is complete at once, which a CPU cannot show. Here a "
        "wait for one blocks the host, and so does a collective after one "
        "with a callback. If a peer needs a later call first, make that call "
        "earlier");
  }
  if (std::ranges::any_of(snapshot.groups, [](const auto& entry) {
        return !entry.second.lost.empty();
      })) {
    finding.notes.emplace_back(
        "Gloo tells only some ranks of a death, and none of a freeze. If the "
        "survivors are to go on, give the calls a timeout, as with "
        "Group()->setTimeout()");
  }
  std::set<uint64_t> groups;
  for (const Call& call : snapshot.open) groups.insert(call.group);
  for (const uint64_t id : groups) {
    const GroupState& group = snapshot.groups.at(id);
    if (group.agreed.empty()) continue;
    const Call& call = group.agreed.back();
    finding.notes.push_back(absl::StrCat("last agreed: ", PlaceOf(call, group),
                                         ", ", CallText(call)));
  }
  return finding;
}

}  // namespace lockstep::internal::inline check
