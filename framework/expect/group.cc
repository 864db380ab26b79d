// Implements group.h, and also the adapter through which the harness uses
// LibTorch. They are in one file because both need the rank's open groups.

#include "lockstep/expect/group.h"

#include <algorithm>
#include <atomic>
#include <mutex>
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
#include "lockstep/check/internal/rank/call_turn.h"
#include "lockstep/expect/internal/open_groups.h"
#include "lockstep/groups/internal/checked_future.h"
#include "lockstep/groups/internal/compute_threads.h"
#include "lockstep/groups/internal/connect/connect.h"
#include "lockstep/groups/internal/connect/membership.h"
#include "lockstep/groups/internal/connect/rendezvous_store.h"
#include "lockstep/groups/internal/error_text.h"
#include "lockstep/harness/internal/common/adapter.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/internal/base/all_ranks.h"
#include "lockstep/internal/stacks/exception_text.h"
#include "torch/csrc/distributed/c10d/FileStore.hpp"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"

namespace lockstep {
namespace internal::inline expect {
namespace {

// The timeout is long so that the test's deadline comes first, as its report
// says more than a backend's timeout would. It is capped because some backends
// keep their milliseconds in 32 bits.
std::chrono::milliseconds BackendTimeout(const Assignment& assignment) {
  return absl::ToChronoMilliseconds(
      std::clamp(assignment.longest_life, absl::Minutes(30), absl::Hours(500)));
}

c10::intrusive_ptr<c10d::Store> OpenStore(const Assignment& assignment,
                                          const std::string& name) {
  const RankPlacement& placement = assignment.placement;
  const std::chrono::milliseconds timeout = BackendTimeout(assignment);
  if (placement.nodes == 0)
    return OpenRendezvousStore(assignment.dir / name, timeout);
  if (placement.store_port != 0) {
    return c10::make_intrusive<c10d::PrefixStore>(
        placement.store_prefix + name,
        ReachStore(placement.master, placement.store_port, timeout));
  }
  // The rendezvous store can wake only processes on one machine, so a cluster
  // uses a FileStore. A worker count of -1 keeps it from deleting its file.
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

// Whether numbers were drawn since the generator was last seeded, with `seed`.
bool HasDrawn(at::Generator generator, uint64_t seed) {
  // The thread that holds the lock may be this one, failing in an operator.
  const std::unique_lock lock(generator.mutex(), std::try_to_lock);
  if (!lock || generator.current_seed() != seed) return false;
  if (!generator.device().is_cpu()) return generator.get_offset() != 0;
  return generator.get<at::CPUGeneratorImpl>()->engine().data().next_ != 0;
}

// What the harness, which does not link LibTorch, calls to use it. In a rank,
// the adapter picks the device, seeds the generators, connects the world's
// group before the test's set-up, and owns all groups until the rank leaves. On
// a cluster it also gives supervisors the master's store, through Publish() and
// LookUp().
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

  void KeepGroups() override { groups_.KeepAll(); }

  void Renew(const Assignment& assignment) override {
    SeedGenerators(GeneratorSeed(assignment));
    RenewHoldBudget();
    CallTurn::Renew();
    const std::scoped_lock lock(subgroups_mutex_, user_store_mutex_);
    groups_.CloseAll();
    user_store_.reset();
    ++renewals_;
  }

  // The threads that are started here for OpenMP, CUDA and NCCL are not
  // std::threads, so only the time of their start tells what they are.
  void Enter(const Assignment& assignment) override {
    const auto run = [](bool starts_threads, ThreadRole role,
                        const auto& step) {
      starts_threads ? NoteThreadsOf(role, step) : step();
    };
    run(assignment.threads > 1, ThreadRole::kCompute,
        [&] { at::set_num_threads(assignment.threads); });
    run(UsesGpus(assignment.backend), ThreadRole::kBackend,
        [&] { SetUp(assignment); });
  }

  void BeforeWait() override { NoteComputeThreads(); }

  bool DrewUnseeded() override {
    const uint64_t seed = GeneratorSeed(AssignmentFor("DrewUnseeded()"));
    return HasDrawn(at::detail::getDefaultCPUGenerator(), seed) ||
           (gpu_generator_ && HasDrawn(*gpu_generator_, seed));
  }

  void AwaitDevice() override {
    const c10::Device device = Device();
    c10::impl::VirtualGuardImpl(device.type())
        .synchronizeDevice(device.index());
  }

  void Leave(bool orderly) override { groups_.Leave(orderly); }

  const GroupPtr& world() const { return world_; }

  GroupPtr Subgroup(const Assignment& assignment, const std::vector<int>& ranks,
                    const std::string& call) {
    const std::scoped_lock lock(subgroups_mutex_);
    groups_.CloseDropped(subgroups_, [&] { Barrier(call); });
    const std::string name = absl::StrCat("group", ++subgroups_);
    if (!std::ranges::binary_search(ranks, assignment.rank)) {
      left_out_ = true;
      return nullptr;
    }
    return Connect(assignment, name, ranks);
  }

  // Whether NewGroup() has given this rank null.
  bool left_out() const { return left_out_; }

  OpenGroups& groups() { return groups_; }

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
    if (const c10::Device device = Device(); device.is_cuda()) {
      c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
      gpu_generator_ = at::globalContext().defaultGenerator(device);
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
        .address = assignment.placement.address,
        .interface = assignment.placement.interface,
        .mode = assignment.nccl_mode,
        .checked = true};
    const auto store = OpenStore(assignment, name);
    const auto connect = IsRealNccl(assignment.backend) ? ConnectNccl
                         : assignment.backend == Backend::kNcclOnCpu
                             ? ConnectNcclOnCpu
                             : ConnectGloo;
    GroupPtr group = connect(store, options);
    groups_.Add(group, ranks, store);
    return group;
  }

  std::optional<at::Generator> gpu_generator_;
  GroupPtr world_;
  OpenGroups groups_;

  std::mutex subgroups_mutex_;
  int subgroups_ = 0;
  std::atomic<bool> left_out_ = false;

  std::mutex user_store_mutex_;
  c10::intrusive_ptr<c10d::Store> user_store_;
  int renewals_ = 0;
};

absl::NoDestructor<TorchAdapter> adapter;

// Throws unless `ranks`, which must be sorted, are distinct ranks of the world.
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
}  // namespace internal::inline expect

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
  ranks_ = internal::adapter->groups().MembersOf(group);
  if (ranks_->empty()) {
    throw std::invalid_argument(
        "Lockstep does not know which ranks are in a subgroup that is not from "
        "NewGroup(). List them in its place, as in {0, 2}");
  }
}

std::vector<int> Among::internal_ranks() const {
  const internal::Assignment& assignment = internal::AssignmentFor("Among()");
  if (outside_) {
    internal::SendToSupervisor(internal::to_supervisor::CheckAmong());
    return {};
  }
  std::vector<int> ranks =
      ranks_ ? *ranks_ : internal::AllRanks(assignment.world_size);
  std::ranges::sort(ranks);
  internal::RequireRanks(
      ranks, assignment.world_size,
      absl::StrCat("Among({", absl::StrJoin(ranks, ", "), "})"));
  const bool takes_part = std::ranges::binary_search(ranks, assignment.rank);
  if (std::ssize(ranks) < assignment.world_size) {
    internal::SendToSupervisor(
        internal::to_supervisor::CheckAmong{ranks, takes_part});
  }
  if (!takes_part) ranks.clear();
  return ranks;
}

c10::Device Device() {
  const internal::Assignment& assignment = internal::AssignmentFor("Device()");
  if (!internal::UsesGpus(assignment.backend)) return c10::kCPU;
  const int index = assignment.backend == Backend::kNccl
                        ? assignment.placement.local_rank
                        : 0;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace lockstep
