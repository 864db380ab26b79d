// Posts the calls and waits of one rank in the shared call table.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_RECORDER_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_RECORDER_H_

#include <cstdint>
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
#include "lockstep/check/internal/common/problem.h"
#include "lockstep/check/internal/common/shared_call_table.h"
#include "lockstep/check/internal/common/table_entries.h"
#include "lockstep/internal/stacks/call_paths.h"

namespace lockstep::internal::inline check {

// Keeps a call from its backend. The test has failed by then.
class RefusedCall : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A rank has one Recorder. The checking backend stamps each call with its
// caller and scopes, and posts it. The recorder numbers the call and keeps the
// rank's waits and thread roles in the table, where the supervisor looks for
// deadlocks. How a call is matched with its peers' is up to the implementation:
// ComparingRecorder does it at once, and RelayingRecorder leaves it to another
// machine.
//
// It is thread-safe, and waits for no other rank except on the table's lock.
class Recorder {
 public:
  using Sink = std::function<void(const Problem&)>;

  Recorder(const Recorder&) = delete;
  virtual ~Recorder() = default;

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
  virtual void NoteSource(const Call& call, int member) = 0;

  // For a call whose wait timed out. It may yet complete, but no peer need
  // answer it any more.
  virtual void Excuse(const Call& call) = 0;
  // The same for a call that has failed or was given up, and meets no peer's.
  virtual void Withdraw(const Call& call) = 0;

  // From now on, waits in the group may end in an error.
  void NoteClosed(uint64_t group);
  // Moreover, all calls in it may stay unanswered.
  void NoteAborted(uint64_t group);
  // By any member whose records are on this board.
  bool WasAborted(uint64_t group);

  // The results of the next three are for Remove().
  SharedCallTable::Id BeginWait(const Call& call, int thread, bool timed);
  SharedCallTable::Id BeginWait(const Call& call, AddressRange future);
  SharedCallTable::Id AddThread(int thread, ThreadRole role);
  void Remove(SharedCallTable::Id id);

  bool HasRole(int thread);

  Row RowOf(const Call& call);

  void Report(const Problem& problem) { sink_(problem); }

  // Reports the problem, closes the call's group to all later calls, and throws
  // RefusedCall.
  [[noreturn]] void Refuse(const Call& call, Problem problem);

  // The methods above are made of these, which a replay calls directly.
  virtual void AddSite(int site, const std::string& raw_stack) = 0;
  void AddNote(TableEntryType type, uint64_t group);
  SharedCallTable::Id AddWait(const Wait& wait);

 protected:
  using Access = SharedCallTable::Access;

  Recorder(SharedCallTable table, int rank, int world_size, Sink sink);

  Access Lock() { return Access(table_); }
  const SharedCallTable& shared_table() const { return table_; }

  // The next four need the table's lock.
  const std::vector<int>& MembersOf(uint64_t group) {
    return groups_[group].ranks;
  }
  // Returns 0, and reports that, if the table is full.
  SharedCallTable::Id Add(Access& table, uint64_t key, std::string_view record);
  void AddOnce(Access& table, TableEntryType type, uint64_t group);
  void KeepLast(Access& table, TableEntryType type, uint64_t owner,
                std::string record);

 private:
  struct Group {
    std::string name;
    std::vector<int> ranks;
    int member = 0;
    int64_t collectives = 0;
  };

  // Matches a numbered call, whose table entry is `record`, with those of its
  // peers. Returns the mismatch, if there is one.
  virtual std::optional<Problem> Match(Access& table, const Call& call,
                                       const std::string& record) = 0;

  // Each is called under the table's lock, as this class changes the table.
  virtual void OnJoin(const std::string& /*name*/,
                      const std::vector<int>& /*ranks*/) {}
  virtual void OnNote(TableEntryType /*type*/, uint64_t /*group*/) {}
  virtual void OnWait(SharedCallTable::Id /*id*/, const Wait& /*wait*/) {}
  virtual void OnThread(SharedCallTable::Id /*id*/,
                        const ThreadNote& /*note*/) {}
  virtual void OnRemove(SharedCallTable::Id /*id*/) {}

  int SiteOfCaller();
  Wait WaitFor(const Call& call) const;

  SharedCallTable table_;
  const int rank_;
  const int world_size_;
  const Sink sink_;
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

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_RECORDER_H_
