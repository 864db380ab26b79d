// A model of how NCCL's hosts and streams wait for each other.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_STREAM_MODEL_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_STREAM_MODEL_H_

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "lockstep/check/internal/common/nccl_event.h"
#include "lockstep/check/internal/supervisor/nccl/hang.h"
#include "lockstep/check/internal/supervisor/nccl/wait_graph.h"

namespace lockstep::internal::inline nccl {

// What is known of the calls that a rank has yet to make.
struct FutureCalls {
  bool none = false;  // Whether it has finished.
  // Whether its device may yet replay CUDA graphs, even so.
  bool replays = false;
  // The thread that makes them, if it is the only one that can.
  std::optional<int> thread;
};

// Each operation becomes a start and an end in a WaitGraph. It starts after the
// previous operation on its stream has ended, and after all that its thread had
// waited for. It ends once its partners have started. A first use of a
// connection also keeps the host from going on until the partners' hosts have
// come to theirs.
//
// A "match" is the step at which the partners of one call, connection or
// barrier come together. It is open until all have come. The operations of one
// rank must be added in their order, but the ranks may be in any.
//
// The steps that remain pending form a hang if they wait for each other in a
// cycle, or for a rank that has finished.
class StreamModel {
 public:
  enum class View {
    // These two say how to treat the groups whose mode is kLazyAndEager.
    kLazy,
    kEager,
    // Only collectives count, and each thread's run one after another. They
    // then hang exactly if the ranks issue them in different orders.
    kIssueOrder,
  };

  explicit StreamModel(View view) : view_(view) {}

  // Returns a copy in which the operations of rivals run in the reverse order,
  // except for those that would get other partners by that.
  StreamModel WithRivalsFirst() const;

  // An `exempt` operation waits for nothing, and nothing waits for it.
  void Issue(const OperationPtr& operation, const nccl_event::Join& group,
             bool exempt);
  // Adds a call that a CUDA graph replays. Its order was checked as it was
  // captured, so it waits only for its partners.
  void Replay(const OperationPtr& operation, const nccl_event::Join& group);
  void Await(int rank, const nccl_event::Await& await);
  // The thread's host waits for all operations of the rank, or for those in
  // `group`.
  void AwaitAll(int rank, int thread, std::optional<uint64_t> group);
  // Ends an unbatched call at once.
  void Withdraw(int rank, int64_t serial);

  void EnterBarrier(const OperationPtr& barrier, const std::vector<int>& ranks);
  // The barriers that these ranks are in need no further rank.
  void OpenBarriers(const std::vector<int>& ranks);

  // From now on the group's calls may stay unanswered. A cycle among calls that
  // were all made still counts.
  void Excuse(uint64_t group) { excused_.insert(group); }
  // The rank's later operations no longer wait for what its threads had waited
  // for.
  void ForgetWaits(int rank);

  // Forgets the operations that have ended.
  void Advance();
  bool HasEnded(const Operation& operation) const;
  bool IsIdle() const { return operations_.empty(); }

  // Prefers a hang that is certain, and then one that a warm-up would not cure.
  // Call Advance() first.
  std::optional<Hang> FindHang(const std::vector<FutureCalls>& future) const;

  // Returns the first batched call that met an unbatched one in a group whose
  // mode is kLazyAndEager. That can happen only in the eager view.
  const std::optional<Hang>& mixed_batching() const { return mixed_batching_; }

 private:
  // A sequence of calls that are paired in their order.
  struct Channel {
    uint64_t group = 0;
    // These three are set only for sends and receives.
    int sender = kAnyRank;
    int receiver = kAnyRank;
    bool of_pair = false;  // Whether the pair has a communicator of its own.
    bool replayed = false;

    auto operator<=>(const Channel&) const = default;
  };

  struct MatchKey {
    Channel channel;
    // Numbers the channel's calls from 1. The number 0 is for the connection.
    int64_t number = 0;
    std::vector<int> barrier_ranks;

    auto operator<=>(const MatchKey&) const = default;
  };

  struct Match {
    MatchKey key;
    std::set<int> missing;
    OperationPtr first;  // The operation that came first.
    // Whether a call in it has a timeout or an Allow that excuses its peers.
    bool may_stay_open = false;
  };

  // The last steps that a thread's next operation must wait for.
  struct Thread {
    StepId host = kNoStep;
    StepId stream = kNoStep;  // Of its current CUDA stream.
  };

  // The rank, the group, and the result of StreamOf(). In the view of the issue
  // order it is the rank, 0 and the thread.
  using Stream = std::tuple<int, uint64_t, int>;

  // The operations of rivals on one stream, in the order in which they run.
  // Their starts stay open while a further rival may go before them.
  struct Rivals {
    struct Queued {
      OperationPtr operation;
      StepId start = kNoStep;
      StepId end = kNoStep;
    };

    std::vector<Queued> queue;
    std::vector<int> yet_to_call;   // Their threads.
    StepId previous_end = kNoStep;  // Of the operation before them all.
  };

  // The edges that a search may follow.
  enum class Edges { kCertainWhenWarm, kCertain, kAll };

  // Returns the channel of a send or a receive of `rank`.
  static Channel ChannelOf(int rank, const Call& transfer, NcclMode mode);

  StepId AddStep(const OperationPtr& operation, std::vector<Edge> edges,
                 bool open = false);
  // Adds the start and the end of an operation that the host has `queued`, and
  // returns them.
  std::pair<StepId, StepId> AddToStream(const OperationPtr& operation,
                                        const Stream& stream, StepId queued);
  // Closes the starts of the rivals that nothing can go before any more, now
  // that `operation` has come to `stream`.
  void CloseRivals(const Operation& operation, const Stream& stream);
  // Adds `operation` to a match, which then waits for `step`. Returns the
  // match.
  StepId Arrive(const MatchKey& key, const std::vector<int>& members,
                const OperationPtr& operation, StepId step);
  void NoteBatching(const MatchKey& key, const OperationPtr& operation);

  bool MayStayOpen(const Match& match) const {
    return match.may_stay_open || excused_.contains(match.key.channel.group);
  }
  static bool WillNeverCome(const Match& match, const FutureCalls& future) {
    return future.none && !(match.key.channel.replayed && future.replays);
  }
  std::vector<Edge> EdgesToFutureCalls(
      const Match& match, const std::vector<FutureCalls>& future) const;
  std::optional<Hang> Search(const std::vector<FutureCalls>& future,
                             Edges allowed) const;
  Hang Explain(const std::vector<Edge>& path, bool is_cycle,
               const std::vector<FutureCalls>& future) const;
  const Match* CounterpartOf(const Match& match) const;

  View view_;
  bool rivals_go_first_ = false;
  std::map<Stream, Rivals> rivals_;
  WaitGraph graph_;
  // The operation of each pending step, except for matches.
  std::map<StepId, OperationPtr> operations_;
  std::map<StepId, Match> open_matches_;
  std::map<MatchKey, StepId> match_by_key_;
  std::map<std::pair<int, int64_t>, StepId> ends_;  // By rank and serial.
  std::map<Stream, StepId> last_ends_;
  std::map<std::pair<int, int>, Thread> threads_;  // By rank and thread.
  // How many calls a rank has made on a channel.
  std::map<std::pair<int, Channel>, int64_t> counts_;
  // The ranks and lazy groups for which a communicator has been made.
  std::set<std::pair<int, uint64_t>> initialized_;
  std::set<uint64_t> excused_;
  std::optional<Hang> mixed_batching_;
};

}  // namespace lockstep::internal::inline nccl

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_STREAM_MODEL_H_
