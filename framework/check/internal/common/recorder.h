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
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/nccl_event.h"
#include "lockstep/check/internal/common/recorder_event.h"
#include "lockstep/check/internal/common/shared_call_table.h"
#include "lockstep/check/internal/common/table_entries.h"
#include "lockstep/internal/base/already_reported.h"
#include "lockstep/internal/stacks/call_paths.h"

namespace lockstep::internal::inline check {

// Thrown in place of passing a call to its backend. The test's failure has
// already been reported by then.
class RefusedCall : public std::runtime_error, public AlreadyReported {
 public:
  using std::runtime_error::runtime_error;
};

// A rank has one Recorder. The checking backend has it annotate each call with
// its caller and scopes, and then posts the call. The recorder numbers the call
// and keeps the rank's waits and thread roles in the table, where the
// supervisor looks for deadlocks. How a call is matched with those of its peers
// is up to the implementation: ComparingRecorder does it at once, and
// RelayingRecorder leaves it to another machine.
//
// It is thread-safe, and waits for no other rank except on the table's lock.
class Recorder {
 public:
  using Sink = std::function<void(const Finding&)>;

  Recorder(const Recorder&) = delete;
  virtual ~Recorder() = default;

  // `hook` is called on the thread of each call, before the call is posted.
  void BeforeEachCall(void (*hook)()) { before_call_ = hook; }

  // Sets where Announce() sends the events of NCCL groups.
  void AnnounceTo(std::function<void(const NcclEvent&)> listener) {
    nccl_listener_ = std::move(listener);
  }
  void Announce(const NcclEvent& event) const {
    if (nccl_listener_) nccl_listener_(event);
  }

  // Notes that the test kills, freezes or delays a rank, or makes a call fail.
  // Any call may then fail because a peer is missing.
  void NotePlannedFaults() { plans_faults_ = true; }
  bool plans_faults() const { return plans_faults_; }

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }

  // Registers this rank as a member of a group, and returns the group's id. A
  // rank's n-th group with a given name and ranks gets the same id as the n-th
  // such group of its peers. From the second on, reports add "#n" to its name.
  uint64_t Join(const std::string& name, const std::vector<int>& ranks);

  // Makes reports show `name` for the group.
  void Rename(uint64_t group, const std::string& name);

  // Call this first in a rank that has been restarted. It removes the waits and
  // threads of the killed process from the table, and notes that its groups
  // have lost a member. Calls, sites and groups are numbered apart from its
  // ones.
  void TakeOver(int restarts);

  // Fills in the call's group, rank, stack, label and allowed mistakes.
  void Annotate(uint64_t group, Call& call);

  // Numbers an annotated call and adds it to the table. Throws RefusedCall if
  // it disagrees with a peer's call, or if an earlier call in the group was
  // refused.
  void Post(Call& call);

  // Notes that a receive from any rank has completed, and that `member` was the
  // sender.
  virtual void NoteSource(const Call& call, int member) = 0;

  // Notes that a wait for `call` has timed out. The call may still complete,
  // but its peers no longer have to answer it.
  virtual void AllowUnanswered(const Call& call) = 0;
  // Notes that `call` has failed or was given up. Its peers do not have to
  // answer it, and it will not be paired with any of their calls.
  virtual void Withdraw(const Call& call) = 0;

  // Notes that this rank has shut the group down, so waits in it may now end
  // with an error.
  void NoteClosed(uint64_t group);
  // Notes that this rank has aborted the group. Waits in it may end with an
  // error, and all its calls may stay unanswered.
  void NoteAborted(uint64_t group);
  // Whether any member that writes to this table has aborted the group.
  bool WasAborted(uint64_t group);

  // Each of the next three adds an entry to the table, and returns the id to
  // pass to Remove() when the wait or the role ends.
  SharedCallTable::Id BeginWait(const Call& call, int thread, bool timed);
  SharedCallTable::Id BeginWait(const Call& call, AddressRange future);
  SharedCallTable::Id AddThread(int thread, ThreadRole role);
  void Remove(SharedCallTable::Id id);

  bool HasRole(int thread);

  Row RowOf(const Call& call);
  // Returns the raw stack of one of this rank's sites.
  std::string StackOf(int site);

  void Report(const Finding& finding) { sink_(finding); }

  // Reports the finding, closes the call's group to all later calls, and throws
  // RefusedCall.
  [[noreturn]] void Refuse(const Call& call, Finding finding);

  // The methods above are built on these three, which a replay calls directly.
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
  // Adds an entry. If the table is full, reports that and returns 0.
  SharedCallTable::Id Add(Access& table, uint64_t key, std::string_view entry);
  void AddOnce(Access& table, TableEntryType type, uint64_t group);
  void KeepLast(Access& table, TableEntryType type, uint64_t owner,
                std::string entry);

 private:
  struct Group {
    std::string name;
    std::vector<int> ranks;
    int member = 0;
    int64_t collectives = 0;
    int64_t replayed_collectives = 0;
  };

  // Matches a numbered call, whose table entry is `entry`, with those of its
  // peers. Returns the mismatch, if there is one.
  virtual std::optional<Finding> Match(Access& table, const Call& call,
                                       const std::string& entry) = 0;

  // Is called under the table's lock, as this class changes the table.
  virtual void OnChange(const RecorderEvent& /*event*/) {}

  int SiteOfCaller();
  Wait WaitFor(const Call& call) const;

  SharedCallTable table_;
  const int rank_;
  const int world_size_;
  const Sink sink_;
  void (*before_call_)() = nullptr;
  std::function<void(const NcclEvent&)> nccl_listener_;
  bool plans_faults_ = false;

  // The table's lock guards these.
  std::map<uint64_t, Group> groups_;
  int64_t serial_ = 0;
  bool full_ = false;

  CallPaths paths_;
  std::mutex sites_mutex_;
  // This is not an Abseil hash table, because their layout under a sanitizer
  // differs from that in the prebuilt library.
  std::unordered_map<std::vector<uintptr_t>, int,
                     absl::Hash<std::vector<uintptr_t>>>
      sites_;
  std::map<int, std::string> stacks_;  // By site.
  int last_site_ = 0;
};

// Returns this rank's recorder. Returns null outside a rank, in a process that
// a rank has forked, and when the checker is off.
Recorder* ActiveRecorder();

// Sets ActiveRecorder(). `recorder` must never be destroyed.
void Activate(Recorder* recorder);

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_RECORDER_H_
