// Implements group.h, and also the adapter through which the harness uses
// LibTorch. They are in one file because both need the rank's open groups.

#include "lockstep/expect/group.h"

#include <algorithm>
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
#include "lockstep/expect/internal/leaves.h"
#include "lockstep/expect/internal/open_groups.h"
#include "lockstep/expect/internal/subgroups.h"
#include "lockstep/groups/internal/checked_future.h"
#include "lockstep/groups/internal/checked_groups.h"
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

  std::vector<GroupPtr> Subgroups(
      const Assignment& assignment, const std::string& call,
      const std::vector<SubgroupRequest>& requests) {
    const std::scoped_lock lock(subgroups_mutex_);
    groups_.CloseDropped(next_number_, [&] {
      next_number_ =
          static_cast<int>(Barrier(call, static_cast<int>(requests.size())));
    });
    std::vector<GroupPtr> groups;
    for (const auto& [ranks, name] : requests) {
      const std::string number = absl::StrCat("group", next_number_++);
      if (!std::ranges::binary_search(ranks, assignment.rank)) {
        left_out_of_a_group = true;
        groups.emplace_back();
        continue;
      }
      groups.push_back(Connect(assignment, absl::StrCat(number, "-", ranks[0]),
                               ranks,
                               {.name = name.empty() ? number : name,
                                .name_is_generated = name.empty()}));
    }
    // A member that went on and died could break a peer that is still
    // connecting.
    if (RanksMayBeLost()) Barrier("the end of " + call);
    return groups;
  }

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
    if (!assignment.group || assignment.history.restarts > 0) return;
    world_ = Connect(assignment, "world", AllRanks(assignment.world_size),
                     {.name = "world"});
  }

  // `options` has only the group's name.
  GroupPtr Connect(const Assignment& assignment, const std::string& store_name,
                   const std::vector<int>& ranks, GroupOptions options) {
    options.global_ranks = {ranks.begin(), ranks.end()};
    options.rank = static_cast<int>(std::ranges::find(ranks, assignment.rank) -
                                    ranks.begin());
    options.device = Device();
    options.timeout = BackendTimeout(assignment);
    options.address = assignment.placement.address;
    options.interface = assignment.placement.interface;
    options.mode = assignment.nccl_mode;
    options.checked = true;
    const auto store = OpenStore(assignment, store_name);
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
  int next_number_ = 1;  // That of the next group, unless ranks were restarted.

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

std::vector<int> MembersOf(const GroupPtr& group) {
  std::vector<int> members = adapter->groups().MembersOf(group);
  for (const c10::Device device : group->getDeviceTypes()) {
    // A group of ours may have been reconfigured, which only the checker knows.
    if (std::vector<int> checked =
            CheckedMembersOf(*group->getBackend(device.type()));
        !checked.empty())
      members = std::move(checked);
  }
  return members;
}

}  // namespace

std::vector<GroupPtr> ConnectSubgroups(
    const std::string& call, const std::vector<SubgroupRequest>& requests) {
  constexpr size_t kMaxNameBytes = 100;
  const Assignment& assignment = AssignmentFor(call);
  for (const auto& [ranks, name] : requests) {
    RequireRanks(ranks, assignment.world_size, call);
    if (name.size() > kMaxNameBytes || name == "world") {
      throw std::invalid_argument(absl::StrCat(
          "lockstep::", call, ": a group's name may have up to ", kMaxNameBytes,
          " bytes, and \"world\" is that of Group()"));
    }
  }
  return adapter->Subgroups(assignment, call, requests);
}

}  // namespace internal::inline expect

c10::intrusive_ptr<c10d::ProcessGroup> Group() {
  if (internal::AssignmentFor("Group()").history.restarts > 0) {
    throw std::logic_error(
        "lockstep::Group() was called in a restarted rank, which is no longer "
        "in "
        "that group. Ask lockstep::Restarts(), and meet the survivors in "
        "NewGroup()");
  }
  if (!internal::adapter->world()) {
    throw std::logic_error(
        "lockstep::Group() was called where no group is connected. Does the "
        "test's World have NoGroup()?");
  }
  return internal::adapter->world();
}

c10::intrusive_ptr<c10d::ProcessGroup> NewGroup(std::vector<int> ranks,
                                                const std::string& name) {
  internal::AssignmentFor("NewGroup()");
  std::ranges::sort(ranks);
  const std::string call =
      absl::StrCat("NewGroup({", absl::StrJoin(ranks, ", "), "}",
                   name.empty() ? "" : ", " + internal::Quoted(name), ")");
  return internal::ConnectSubgroups(call, {{ranks, name}})[0];
}

c10::intrusive_ptr<c10d::Store> Store() {
  return internal::adapter->UserStore(internal::AssignmentFor("Store()"));
}

Among::Among(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  group ? TakeGroup(group->getSize(), internal::MembersOf(group))
        : TakeGroup(0, {});
}

Among::Among(const c10::intrusive_ptr<c10d::Backend>& backend) {
  backend ? TakeGroup(backend->getSize(), internal::CheckedMembersOf(*backend))
          : TakeGroup(0, {});
}

void Among::TakeGroup(int size, std::vector<int> members) {
  outside_ = size == 0;
  if (outside_ && !internal::left_out_of_a_group) {
    throw std::invalid_argument(
        "A check was given a null group that is not from NewGroup() or a "
        "split, and would "
        "pass without looking");
  }
  const bool is_world = size == internal::AssignmentFor("Among()").world_size;
  if (outside_ || (is_world && members.empty())) return;
  if (members.empty()) {
    throw std::invalid_argument(
        "Lockstep does not know which ranks are in a subgroup that is not from "
        "NewGroup() and is not checked. Give its backend to "
        "lockstep::Checked(), or list the ranks in its place, as in {0, 2}");
  }
  ranks_ = std::move(members);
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
