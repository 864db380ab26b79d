// NCCL's rules of order, applied to the recorded calls of a program. This
// package starts no process and needs neither LibTorch nor a GPU.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_RULES_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_RULES_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/check/internal/common/nccl_event.h"
#include "lockstep/check/internal/supervisor/nccl/hang.h"
#include "lockstep/check/internal/supervisor/nccl/stream_model.h"

namespace lockstep::internal::inline nccl {

// Gives each event to three StreamModels: one for lazy groups, one for eager
// groups, and one for the order of collectives. The result depends on each
// rank's own order of events, and not on how the ranks were timed.
//
// Once a call has rivals, the first two models each get a copy, in which the
// rivals' calls go first. So both orders are checked in one run.
class NcclRules {
 public:
  explicit NcclRules(int world_size) : announced_(world_size) {}

  // Ignores an event that names an unknown group or a rank outside the world.
  void Apply(int rank, const NcclEvent& event);

  // A thread enters the harness's barrier `name` among `ranks`.
  void EnterBarrier(int rank, int thread, std::string name,
                    const std::vector<int>& ranks);
  // The harness has let `ranks` pass their barriers.
  void OpenBarriers(const std::vector<int>& ranks);

  // The test has killed or frozen a member of the group, so no call in it needs
  // an answer.
  void NoteLostMember(uint64_t group);
  // The rank may make calls again after a Finish, as it may be reused.
  void Resume(int rank) { announced_[rank] = {}; }

  // Forgets what has ended, and returns whether a hang is possible.
  bool Advance();

  // Returns the hangs that the events so far lead to, the one to report first.
  // `future` has an entry for each rank. Call Advance() first.
  std::vector<Hang> FindHangs(std::vector<FutureCalls> future) const;

 private:
  enum { kLazyModel, kEagerModel, kOrderModel, kLazyRivals, kEagerRivals };

  bool IsRank(int rank) const {
    return rank >= 0 && rank < std::ssize(announced_);
  }
  bool HasValidPeer(const Call& call) const {
    return call.side == Side::kCollective || IsRank(call.peer);
  }
  // Returns null if the rules do not apply to the rank's calls in the group.
  const nccl_event::Join* GroupOf(int rank, uint64_t group) const;
  void Issue(int rank, int thread, std::vector<Call> calls,
             std::vector<int> rivals = {});
  void Replay(int rank, const Call& call);
  void Withdraw(int rank, int64_t serial);
  // Returns the hangs of the lazy and the eager model with these indices.
  std::vector<Hang> HangsByMode(const std::vector<FutureCalls>& future,
                                int lazy_model, int eager_model) const;

  std::vector<StreamModel> models_ = {
      StreamModel(StreamModel::View::kLazy),
      StreamModel(StreamModel::View::kEager),
      StreamModel(StreamModel::View::kIssueOrder)};
  std::map<uint64_t, nccl_event::Join> groups_;
  std::set<std::pair<int, uint64_t>> given_up_;  // By rank and group.
  // The calls of the batches that have not ended, by rank and group.
  std::map<std::pair<int, uint64_t>, std::vector<Call>> batches_;
  std::vector<FutureCalls> announced_;  // What each rank has said in a Finish.
  int64_t operations_ = 0;
};

}  // namespace lockstep::internal::inline nccl

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_RULES_H_
