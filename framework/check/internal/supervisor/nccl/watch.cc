#include "lockstep/check/internal/supervisor/nccl/watch.h"

#include <algorithm>
#include <map>

#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline nccl {
namespace {

// Returns the rank's thread that can make calls, unless it has several.
std::optional<int> OnlyCallingThread(int rank,
                                     const std::vector<ThreadInfo>& threads,
                                     const CallTableSnapshot& calls) {
  // The callback of a future may make calls, on a thread that is yet to start.
  if (std::ranges::any_of(calls.waits, [&](const Wait& wait) {
        return wait.rank == rank && wait.thread == 0;
      })) {
    return std::nullopt;
  }
  std::map<int, ThreadRole> roles;
  if (calls.roles.contains(rank)) roles = calls.roles.at(rank);
  std::optional<int> only;
  for (const ThreadInfo& thread : threads) {
    const ThreadRole role = roles[thread.id];
    const bool may_call = role == ThreadRole::kProgram ||
                          role == ThreadRole::kCallback ||
                          (role == ThreadRole::kTaskPool &&
                           thread.state != ThreadInfo::State::kParked);
    if (!may_call) continue;
    if (only) return std::nullopt;
    only = thread.id;
  }
  return only;
}

}  // namespace

std::optional<Finding> NcclWatch::Look(
    absl::FunctionRef<CallTableSnapshot()> calls,
    const std::vector<bool>& finished,
    absl::FunctionRef<std::vector<ThreadInfo>(int rank)> threads_of,
    absl::Duration settling_time) {
  const std::optional<absl::Duration> seen_before =
      std::exchange(first_seen_, std::nullopt);
  if (!rules_.Advance()) return std::nullopt;

  const CallTableSnapshot snapshot = calls();
  for (const auto& [id, group] : snapshot.groups) {
    if (!group.lost.empty()) rules_.NoteLostMember(id);
  }
  std::vector<FutureCalls> future(finished.size());
  for (int rank = 0; rank < std::ssize(finished); ++rank) {
    future[rank].none = finished[rank];
    if (!finished[rank])
      future[rank].thread = OnlyCallingThread(rank, threads_of(rank), snapshot);
  }
  const std::vector<Hang> hangs = rules_.FindHangs(std::move(future));
  if (hangs.empty()) return std::nullopt;
  first_seen_ = seen_before.value_or(Uptime());
  if (Uptime() < *first_seen_ + settling_time) return std::nullopt;
  return DescribeHangs(hangs, snapshot);
}

}  // namespace lockstep::internal::inline nccl
