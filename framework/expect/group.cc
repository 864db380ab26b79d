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
#include "lockstep/groups/membership.h"
#include "lockstep/groups/rendezvous_store.h"
#include "lockstep/harness/adapter.h"
#include "lockstep/harness/rank_link.h"
#include "lockstep/process/exception_text.h"
#include "torch/csrc/distributed/c10d/FileStore.hpp"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"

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

c10::intrusive_ptr<c10d::Store> OpenStore(const Assignment& assignment,
                                          const std::string& name) {
  const RankSeat& seat = assignment.seat;
  const std::chrono::milliseconds timeout = BackendTimeout(assignment);
  if (seat.nodes == 0)
    return OpenRendezvousStore(assignment.dir / name, timeout);
  if (seat.store_port != 0) {
    return c10::make_intrusive<c10d::PrefixStore>(
        seat.store_prefix + name,
        ReachStore(seat.master, seat.store_port, timeout));
  }
  // Our own wakes only the processes of one machine. With -1, the file stays.
  auto store =
      c10::make_intrusive<c10d::FileStore>(assignment.common_dir / name, -1);
  store->setTimeout(timeout);
  return store;
}

c10::intrusive_ptr<c10d::Store> MastersStore(const Cluster& cluster) {
  return ReachStore(cluster.master_address, cluster.master_port,
                    std::chrono::seconds(10));
}

void SeedGenerators(uint64_t seed) {
  if (Device().is_cuda()) return at::manual_seed(seed);
  // at::manual_seed() would initialise CUDA, and the rank may yet fork.
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(seed);
}

class TorchAdapter : public Adapter {
 public:
  TorchAdapter() {
    linked_adapter = this;
    message_of = MessageWithoutStack;
  }

  void Publish(const Cluster& cluster, const std::string& key,
               const std::string& value) override {
    HostStore(cluster);
    const auto store = MastersStore(cluster);
    store->set(key, value);
    store->wait({key});  // set() has no reply.
  }

  std::string LookUp(const Cluster& cluster, const std::string& key) override {
    const auto store = MastersStore(cluster);
    return store->check({key}) ? store->get_to_str(key) : "";
  }

  void KeepGroups() override {
    const std::scoped_lock lock(groups_mutex_);
    kept_groups_ = groups_.size();
  }

  void Renew(const Assignment& assignment) override {
    SeedGenerators(GeneratorSeed(assignment));
    const std::scoped_lock lock(groups_mutex_, members_mutex_,
                                user_store_mutex_);
    while (groups_.size() > kept_groups_) {
      if (assignment.backend == Backend::kNccl) groups_.back()->shutdown();
      members_.erase(groups_.back().get());
      groups_.pop_back();
    }
    user_store_.reset();
    ++renewals_;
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
    NoteUseOfCaseState();
    const std::scoped_lock lock(user_store_mutex_);
    if (!user_store_) {
      user_store_ = OpenStore(assignment, absl::StrCat("store", renewals_));
    }
    return user_store_;
  }

 private:
  void SetUp(const Assignment& assignment) {
    at::set_num_threads(assignment.threads);
    if (const c10::Device device = Device(); device.is_cuda()) {
      c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
    }
    SeedGenerators(GeneratorSeed(assignment));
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
        .address = assignment.seat.address,
        .interface = assignment.seat.interface,
        .checked = true};
    const auto store = OpenStore(assignment, name);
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
  size_t kept_groups_ = 0;
  int subgroups_ = 0;
  std::atomic<bool> left_out_ = false;

  std::mutex members_mutex_;
  std::map<const void*, std::vector<int>> members_;

  std::mutex user_store_mutex_;
  c10::intrusive_ptr<c10d::Store> user_store_;
  int renewals_ = 0;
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

std::vector<int> Among::internal_ranks() const {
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
  const int index =
      assignment.backend == Backend::kNccl ? assignment.seat.local_rank : 0;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace lockstep
