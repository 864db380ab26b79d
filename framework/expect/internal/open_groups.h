// The groups that Lockstep has connected in a rank, and when to close them.

#ifndef LOCKSTEP_EXPECT_INTERNAL_OPEN_GROUPS_H_
#define LOCKSTEP_EXPECT_INTERNAL_OPEN_GROUPS_H_

#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/parallel/internal/replicas.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"

namespace lockstep::internal::inline expect {

// A group holds sockets and threads, so those that a test has dropped must not
// pile up. But a member that closed its group at once could cut off a peer that
// is still in its last call. So a group is closed only when all its members
// have found it dropped at one meeting of the ranks. Thread-safe.
class OpenGroups {
 public:
  // `group` must have no other user yet. `store` is the members' own.
  void Add(const GroupPtr& group, std::vector<int> ranks,
           c10::intrusive_ptr<c10d::Store> store);

  // The groups so far are never closed by the next two functions.
  void KeepAll();

  // Calls `barrier`, which must block until all ranks have made their call with
  // the same `barrier_id`. Then closes the groups that all members had dropped
  // before.
  void CloseDropped(int barrier_id, absl::FunctionRef<void()> barrier);
  void CloseAll();

  // Ends all NCCL groups, as the end of the process would not. Unless
  // `orderly`, peers may not take part.
  void Leave(bool orderly);

  // The members' ranks in the world. Empty for a group that is not ours.
  std::vector<int> MembersOf(const GroupPtr& group);

 private:
  struct Entry {
    bool IsDropped() const;

    GroupPtr group;
    std::vector<int> ranks;
    c10::intrusive_ptr<c10d::Store> store;
    size_t own_references = 0;  // To the group's backend.
    bool kept = false;
  };

  void CloseIf(absl::FunctionRef<bool(const Entry&)> closes);

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_OPEN_GROUPS_H_
