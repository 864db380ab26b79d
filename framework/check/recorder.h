// A rank's side of the board: posts its calls and waits, and compares each call
// with those that other ranks have posted before.

#ifndef LOCKSTEP_CHECK_RECORDER_H_
#define LOCKSTEP_CHECK_RECORDER_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "lockstep/check/board.h"
#include "lockstep/check/problem.h"
#include "lockstep/check/records.h"
#include "lockstep/process/call_paths.h"

namespace lockstep::internal {

// Keeps a call from its backend. The test has failed by then.
class RefusedCall : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// What a rank has told its Recorder, for one on another machine.
struct Act {
  enum Type : uint8_t {
    kJoin,       // text, ranks
    kSite,       // number, text
    kPost,       // call
    kSource,     // call, number
    kWithdraw,   // call
    kExcuse,     // call
    kNote,       // number, group
    kBeginWait,  // number, wait
    kThread,     // number, thread
    kRemove,     // number
  };

  Type type = kPost;
  int64_t number = 0;
  uint64_t group = 0;
  std::string text;
  std::vector<int> ranks;
  Call call;
  Wait wait;
  ThreadNote thread;
};

// Thread-safe. Nothing here waits for another rank, but for the board's lock.
class Recorder {
 public:
  using Sink = std::function<void(const Problem&)>;

  Recorder(Board board, int rank, int world_size, Sink sink);

  // From now on it compares no calls, and passes on all that it is told, in
  // order. For a rank whose peers cannot all see its board.
  void RelayTo(std::function<void(const Act&)> relay) {
    relay_ = std::move(relay);
  }

  // Does what the Recorder of the same rank has passed on. Acts of different
  // ranks may come in any order. May throw.
  void Replay(const Act& act);

  // `hook` is called on the thread of each call, before the call is posted.
  void BeforeEachCall(void (*hook)()) { before_call_ = hook; }

  // The test kills, freezes or delays a rank, or makes a call fail. Any call
  // may then fail for want of a peer.
  void NotePlannedFaults() { plans_faults_ = true; }
  bool plans_faults() const { return plans_faults_; }

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }

  // Returns the group's id. A rank's n-th group of one name and list of ranks
  // is the same as the n-th of its peers.
  uint64_t Join(const std::string& name, const std::vector<int>& ranks);

  // Says who makes the call, from where, and in which scopes.
  void Stamp(uint64_t group, Call& call);

  // Numbers and posts a stamped call. Throws RefusedCall if it does not fit a
  // peer's, or if the group has had a refusal.
  void Post(Call& call);

  // For a receive from any rank that has completed. `member` sent it.
  void NoteSource(const Call& call, int member);

  // For a call whose wait timed out. It may yet complete, but no peer need
  // answer it any more.
  void Excuse(const Call& call);
  // The same for a call that has failed or was given up, and meets no peer's.
  void Withdraw(const Call& call);

  // From now on, waits in the group may end in an error.
  void NoteClosed(uint64_t group);
  // Moreover, all calls in it may stay unanswered.
  void NoteAborted(uint64_t group);
  // By any member whose records are on this board.
  bool WasAborted(uint64_t group);

  // The results of the next three are for Remove().
  Board::Id BeginWait(const Call& call, int thread, bool timed);
  Board::Id BeginWait(const Call& call, AddressRange future);
  Board::Id AddThread(int thread, ThreadRole role);
  void Remove(Board::Id id);

  bool HasRole(int thread);

  Row RowOf(const Call& call);

  void Report(const Problem& problem) { sink_(problem); }

  // Reports the problem, closes the call's group to all later calls, and throws
  // RefusedCall.
  [[noreturn]] void Refuse(const Call& call, Problem problem);

 private:
  using Access = Board::Access;

  // A receive that cannot be paired before an earlier one from any rank is.
  struct Deferred {
    Call call;
    Board::Id id = 0;
  };
  struct Group {
    std::string name;
    std::vector<int> ranks;
    int member = 0;
    int64_t collectives = 0;
    std::map<int, std::deque<Deferred>> deferred;  // By tag.
  };

  int SiteOfCaller();
  void AddSite(int site, const std::string& raw_stack);
  void AddNote(Record type, uint64_t group);
  Wait WaitFor(const Call& call) const;
  Board::Id AddWait(const Wait& wait);
  void AddGivenUp(Access& board, const Call& call);
  // 0 if the board is full, which is then reported.
  Board::Id Add(Access& board, uint64_t key, std::string_view record);
  void AddOnce(Access& board, Record type, uint64_t group);
  void KeepLast(Access& board, Record type, uint64_t owner, std::string record);

  // Each returns what does not fit, if anything.
  std::optional<Problem> PostCollective(Access& board, const Call& call,
                                        const std::string& record);
  std::optional<Problem> PostTransfer(Access& board, const Call& call);
  std::optional<Problem> Pair(Access& board, const Call& call);
  std::optional<Problem> PairDeferred(Access& board, uint64_t group, int tag);
  std::optional<Problem> CheckAnySource(Access& board, uint64_t group,
                                        int receiver, int tag);
  std::optional<Problem> Check(const Call& call, std::string_view record);

  Board board_;
  const int rank_;
  const int world_size_;
  const Sink sink_;

  std::function<void(const Act&)> relay_;
  bool replays_ = false;
  std::map<int64_t, Board::Id> replayed_ids_;
  void (*before_call_)() = nullptr;
  bool plans_faults_ = false;

  // The board's lock guards these.
  std::map<uint64_t, Group> groups_;
  int64_t serial_ = 0;
  bool full_ = false;

  CallPaths paths_;
  std::mutex sites_mutex_;
  // Not Abseil's table, whose layout under a sanitizer differs from that in
  // the prebuilt library.
  std::unordered_map<std::vector<uintptr_t>, int,
                     absl::Hash<std::vector<uintptr_t>>>
      sites_;
  std::vector<std::string> stacks_ = {""};  // By site.
};

// Null outside a rank, in a process that a rank forked, and with the checker
// off.
Recorder* ActiveRecorder();

// `recorder` must never die.
void Activate(Recorder* recorder);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_CHECK_RECORDER_H_
