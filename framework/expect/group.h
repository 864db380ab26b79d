// A rank's process groups, store and device.
//
// These functions run in a rank, on any of its threads, and throw
// std::logic_error outside a rank. Only NewGroup() waits for other ranks.
// Lockstep keeps a group open until all ranks are done, or until a later
// NewGroup() finds that all its members have released it.

#ifndef LOCKSTEP_EXPECT_GROUP_H_
#define LOCKSTEP_EXPECT_GROUP_H_

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "c10/core/Device.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
#include "torch/csrc/distributed/c10d/Store.hpp"

namespace lockstep {

// The group of all ranks, on the case's backend. It is connected before any
// set-up runs. Throws in a world with NoGroup(), and in a restarted rank.
c10::intrusive_ptr<c10d::ProcessGroup> Group();

// Connects a group of `ranks`, numbered in ascending order, and returns null on
// the ranks outside it. Every rank of the world must make the same call, and it
// blocks until all have. If they differ, it throws on all of them. Reports use
// the `name`, which may have up to 100 bytes.
c10::intrusive_ptr<c10d::ProcessGroup> NewGroup(std::vector<int> ranks,
                                                const std::string& name = "");

// A store that the ranks of this test share, for code that connects by itself.
// It starts empty. No other rank need make the call.
c10::intrusive_ptr<c10d::Store> Store();

// The device for this rank's tensors: the CPU on Backend::kGloo and kNcclOnCpu,
// GPU Rank() on kNccl (on a cluster, $LOCAL_RANK), and GPU 0 on kGlooOneGpu and
// kNcclOneGpu. If it is a GPU, it is also the main thread's current device.
c10::Device Device();

// The ranks that take part in a check: all, those listed, or those of a group.
// On any other rank, such as one where NewGroup() returned null, the check does
// nothing. If only such ranks call the check, nothing is compared, and the test
// fails with an error.
class Among {
 public:
  Among() = default;
  // NOLINTBEGIN(google-explicit-constructor): each is written as an argument.
  Among(std::initializer_list<int> ranks) : ranks_(ranks) {}
  Among(std::vector<int> ranks) : ranks_(std::move(ranks)) {}
  // These throw for a subgroup that is neither Lockstep's nor checked: list its
  // ranks instead.
  Among(const c10::intrusive_ptr<c10d::ProcessGroup>& group);
  Among(const c10::intrusive_ptr<c10d::Backend>& backend);
  // NOLINTEND(google-explicit-constructor)

  // Returns the ranks in ascending order, or none if this rank is not among
  // them. Throws if the list is invalid.
  std::vector<int> internal_ranks() const;
  // Returns those `ranks` in the order of the list or the group.
  std::vector<int> internal_order(const std::vector<int>& ranks) const {
    return ranks_.value_or(ranks);
  }

 private:
  // `size` is 0 for a null group, and `members` is empty if they are unknown.
  void TakeGroup(int size, std::vector<int> members);

  std::optional<std::vector<int>> ranks_;
  bool outside_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_EXPECT_GROUP_H_
