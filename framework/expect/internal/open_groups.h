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
// is still in its last call. So each member counts itself in the group's store
// when it finds the group dropped, and after a barrier the group is closed if
// all members did. Thread-safe.
class OpenGroups {
 public:
  // `group` must have no other user yet. Only its members may use `store`.
  void Add(const GroupPtr& group, std::vector<int> ranks,
           c10::intrusive_ptr<c10d::Store> store);

  // Exempts the groups added so far from CloseDropped() and CloseAll().
  void KeepAll();

  // Calls `barrier`, which must block until all ranks have called this with the
  // same `barrier_id`. Then closes the groups that all their members had
  // dropped before the barrier.
  void CloseDropped(int barrier_id, absl::FunctionRef<void()> barrier);
  void CloseAll();

  // Shuts down all NCCL groups, which exiting the process would not do. Unless
  // `orderly`, the peers may not take part, so the groups are aborted.
  void Leave(bool orderly);

  // Returns the members' ranks in the world, or none if `group` was not added.
  std::vector<int> MembersOf(const GroupPtr& group);

 private:
  struct Entry {
    bool IsDropped() const;

    GroupPtr group;
    std::vector<int> ranks;
    c10::intrusive_ptr<c10d::Store> store;
    // How many references to the group's backend there were before it had
    // users.
    size_t own_references = 0;
    bool kept = false;
  };

  void CloseIf(absl::FunctionRef<bool(const Entry&)> closes);

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_OPEN_GROUPS_H_
