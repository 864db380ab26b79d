// Also the harness's adapter for LibTorch, as the two share a rank's state.

#include "lockstep/expect/group.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <numeric>
#include <ranges>
#include <stdexcept>
#include <string>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/Context.h"
#include "ATen/Parallel.h"
#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "c10/core/impl/VirtualGuardImpl.h"
#include "lockstep/groups/compute_threads.h"
#include "lockstep/groups/connect.h"
#include "lockstep/groups/error_text.h"
#include "lockstep/groups/rendezvous_store.h"
#include "lockstep/harness/adapter.h"
#include "lockstep/harness/rank_link.h"
#include "lockstep/process/exception_text.h"

namespace lockstep {
namespace internal {
namespace {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

// Our deadline comes first and says more than a backend's timeout would. Some
// of those hold their milliseconds in 32 bits.
std::chrono::milliseconds BackendTimeout(const Assignment& assignment) {
  return absl::ToChronoMilliseconds(
      std::clamp(assignment.longest_life, absl::Minutes(30), absl::Hours(500)));
}

std::vector<int> AllRanks(int world_size) {
  std::vector<int> all(world_size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

class TorchAdapter : public Adapter {
 public:
  TorchAdapter() {
    linked_adapter = this;
    message_of = MessageWithoutStack;
  }

  void Enter(const Assignment& assignment) override {
    // Gloo's threads have names to know them by. Not all others do.
    if (assignment.threads == 1 && assignment.backend == Backend::kGloo) {
      return SetUp(assignment);
    }
    NoteThreadsOf([&] { SetUp(assignment); });
  }

  void BeforeWait() override { NoteComputeThreads(); }

  void AwaitDevice() override {
    const c10::Device device = Device();
    c10::impl::VirtualGuardImpl(device.type())
        .synchronizeDevice(device.index());
  }

  // Gloo holds only threads and sockets. Its destructor would wait for work
  // that may never end.
  void Leave(bool orderly) override {
    if (AssignmentFor("Leave()").backend != Backend::kNccl) return;
    const std::scoped_lock lock(groups_mutex_);
    for (const GroupPtr& group : std::views::reverse(groups_)) {
      orderly ? group->shutdown() : group->abort();
    }
  }

  const GroupPtr& world() const { return world_; }

  GroupPtr Subgroup(const Assignment& assignment, const std::vector<int>& ranks,
                    const std::string& call) {
    const std::scoped_lock lock(groups_mutex_);
    Barrier(call);
    const std::string name = absl::StrCat("group", ++subgroups_);
    if (!std::ranges::binary_search(ranks, assignment.rank)) {
      left_out_ = true;
      return nullptr;
    }
    return Connect(assignment, name, ranks);
  }

  // Whether NewGroup() has given this rank null.
  bool left_out() const { return left_out_; }

  // Empty for a group that is not ours.
  std::vector<int> MembersOf(const GroupPtr& group) {
    const std::scoped_lock lock(members_mutex_);
    const auto found = members_.find(group.get());
    return found == members_.end() ? std::vector<int>() : found->second;
  }

  c10::intrusive_ptr<c10d::Store> UserStore(const Assignment& assignment) {
    const std::scoped_lock lock(user_store_mutex_);
    if (!user_store_) {
      user_store_ = OpenRendezvousStore(assignment.dir / "store",
                                        BackendTimeout(assignment));
    }
    return user_store_;
  }

 private:
  void SetUp(const Assignment& assignment) {
    at::set_num_threads(assignment.threads);
    if (const c10::Device device = Device(); device.is_cuda()) {
      c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
      at::manual_seed(assignment.seed);
    } else {
      // at::manual_seed() would initialise CUDA, and the rank may yet fork.
      at::Generator generator = at::detail::getDefaultCPUGenerator();
      generator.set_current_seed(assignment.seed);
    }
    if (!assignment.group) return;
    world_ = Connect(assignment, "world", AllRanks(assignment.world_size));
  }

  GroupPtr Connect(const Assignment& assignment, const std::string& name,
                   const std::vector<int>& ranks) {
    const GroupOptions options{
        .name = name,
        .global_ranks = {ranks.begin(), ranks.end()},
        .rank = static_cast<int>(std::ranges::find(ranks, assignment.rank) -
                                 ranks.begin()),
        .device = Device(),
        .timeout = BackendTimeout(assignment),
        .checked = true};
    const auto store =
        OpenRendezvousStore(assignment.dir / name, options.timeout);
    groups_.push_back(assignment.backend == Backend::kNccl
                          ? ConnectNccl(store, options)
                          : ConnectGloo(store, options));
    const std::scoped_lock lock(members_mutex_);
    members_[groups_.back().get()] = ranks;
    return groups_.back();
  }

  GroupPtr world_;

  std::mutex groups_mutex_;
  std::vector<GroupPtr> groups_;
  int subgroups_ = 0;
  std::atomic<bool> left_out_ = false;

  std::mutex members_mutex_;
  std::map<const void*, std::vector<int>> members_;

  std::mutex user_store_mutex_;
  c10::intrusive_ptr<c10d::Store> user_store_;
};

absl::NoDestructor<TorchAdapter> adapter;

// `ranks` are ascending.
void RequireRanks(const std::vector<int>& ranks, int world_size,
                  const std::string& call) {
  if (ranks.empty() || ranks.front() < 0 || ranks.back() >= world_size ||
      std::ranges::adjacent_find(ranks) != ranks.end()) {
    throw std::invalid_argument(absl::StrCat(
        "lockstep::", call, " needs one or more different ranks from 0 to ",
        world_size - 1));
  }
}

}  // namespace
}  // namespace internal

c10::intrusive_ptr<c10d::ProcessGroup> Group() {
  internal::AssignmentFor("Group()");
  if (!internal::adapter->world()) {
    throw std::logic_error(
        "lockstep::Group() was called where no group is connected. Does the "
        "test's World have NoGroup()?");
  }
  return internal::adapter->world();
}

c10::intrusive_ptr<c10d::ProcessGroup> NewGroup(std::vector<int> ranks) {
  const internal::Assignment& assignment =
      internal::AssignmentFor("NewGroup()");
  std::ranges::sort(ranks);
  const std::string call =
      absl::StrCat("NewGroup({", absl::StrJoin(ranks, ", "), "})");
  internal::RequireRanks(ranks, assignment.world_size, call);
  return internal::adapter->Subgroup(assignment, ranks, call);
}

c10::intrusive_ptr<c10d::Store> Store() {
  return internal::adapter->UserStore(internal::AssignmentFor("Store()"));
}

Among::Among(const c10::intrusive_ptr<c10d::ProcessGroup>& group)
    : outside_(!group) {
  if (outside_ && !internal::adapter->left_out()) {
    throw std::invalid_argument(
        "A check was given a null group that is not from NewGroup(), and would "
        "pass without looking");
  }
  if (outside_ ||
      group->getSize() == internal::AssignmentFor("Among()").world_size)
    return;
  ranks_ = internal::adapter->MembersOf(group);
  if (ranks_->empty()) {
    throw std::invalid_argument(
        "Lockstep does not know which ranks are in a subgroup that is not from "
        "NewGroup(). List them in its place, as in {0, 2}");
  }
}

std::vector<int> Among::Resolve() const {
  const internal::Assignment& assignment = internal::AssignmentFor("Among()");
  if (outside_) return {};
  std::vector<int> ranks =
      ranks_ ? *ranks_ : internal::AllRanks(assignment.world_size);
  std::ranges::sort(ranks);
  internal::RequireRanks(
      ranks, assignment.world_size,
      absl::StrCat("Among({", absl::StrJoin(ranks, ", "), "})"));
  if (!std::ranges::binary_search(ranks, assignment.rank)) ranks.clear();
  return ranks;
}

c10::Device Device() {
  const internal::Assignment& assignment = internal::AssignmentFor("Device()");
  if (assignment.backend == Backend::kGloo) return c10::kCPU;
  const int index = assignment.backend == Backend::kNccl ? assignment.rank : 0;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace lockstep
