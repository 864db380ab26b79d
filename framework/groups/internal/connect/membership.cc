#include "lockstep/groups/internal/connect/membership.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "c10/core/impl/VirtualGuardImpl.h"
#include "lockstep/groups/checked.h"
#include "lockstep/groups/internal/connect/connect.h"
#include "lockstep/groups/internal/connect/rendezvous_store.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/internal/base/process_local.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/ipc/address.h"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

namespace lockstep::internal::inline groups {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;
using std::chrono::milliseconds;

struct HostedStores {
  std::mutex mutex;
  std::map<int, StorePtr> by_port;
};

StorePtr JoinMaster(const Cluster& place, int64_t meeting,
                    milliseconds timeout) {
  if (place.rank == 0) HostStore(place);
  const StorePtr store =
      ReachStore(place.master_address, place.master_port, timeout);
  // The server outlives this membership, so each rank counts its connections to
  // get a fresh key prefix.
  const std::string world = absl::StrCat("lockstep/", place.restarts, "/",
                                         place.world_size, "/", meeting, "/");
  const int64_t visit =
      store->add(absl::StrCat(world, "visits/", place.rank), 1);
  return c10::make_intrusive<c10d::PrefixStore>(absl::StrCat(world, visit),
                                                store);
}

// This key is set to "" once all ranks have connected, or to the reason why
// they never will.
constexpr char kEveryone[] = "everyone";

// Waits for all ranks, and names the missing ones on a timeout. Gloo would only
// say that it timed out.
void AwaitEveryone(c10d::Store& store, const Cluster& place,
                   milliseconds timeout) {
  const auto key = [](int rank) { return absl::StrCat("here/", rank); };
  store.set(key(place.rank), "");
  if (store.add("count", 1) == place.world_size) store.set(kEveryone, "");
  try {
    store.wait({kEveryone}, timeout);
  } catch (const c10::DistStoreError&) {
    std::vector<int> missing;
    for (int rank = 0; rank < place.world_size; ++rank) {
      if (!store.check({key(rank)})) missing.push_back(rank);
    }
    if (missing.empty()) throw;
    throw std::runtime_error(
        absl::StrCat(NameRanks(missing), " of ", place.world_size,
                     " did not connect within ",
                     absl::FormatDuration(absl::FromChrono(timeout))));
  }
  const std::string problem = store.get_to_str(kEveryone);
  if (!problem.empty()) throw std::runtime_error(problem);
}

// Returns the address that Gloo should listen on. The master's name may resolve
// to loopback on its own machine, as on Debian. Ranks there use the address
// that leads to a rank on another machine.
std::string OwnAddress(c10d::Store& store, const Cluster& place) {
  const auto key = [](int rank) { return absl::StrCat("address/", rank); };
  std::string own = OrThrow(AddressToward(place.master_address));
  store.set(key(place.rank), own);
  for (int rank = place.world_size - 1; rank >= 0 && IsLoopback(own); --rank) {
    own = OrThrow(AddressToward(store.get_to_str(key(rank))));
  }
  return own;
}

}  // namespace

StorePtr ReachStore(const std::string& host, int port, milliseconds timeout) {
  // Fail at once for an unknown host, which TCPStore would retry until its
  // timeout.
  OrThrow(AddressToward(host));
  return c10::make_intrusive<c10d::TCPStore>(
      host, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(port),
                                  .waitWorkers = false,
                                  .timeout = timeout});
}

void HostStore(const Cluster& cluster) {
  if (cluster.launcher_hosts_store) return;
  auto& hosted = ProcessLocal<HostedStores>();
  const std::scoped_lock lock(hosted.mutex);
  StorePtr& store = hosted.by_port[cluster.master_port];
  if (store) return;
  // We open the socket ourselves, because TCPStore would listen on all
  // interfaces.
  const Fd listener =
      OrThrow(Listen(cluster.master_address, cluster.master_port));
  store = c10::make_intrusive<c10d::TCPStore>(
      IsLoopback(cluster.master_address) ? cluster.master_address : "127.0.0.1",
      c10d::TCPStoreOptions{
          .port = static_cast<uint16_t>(cluster.master_port),
          .isServer = true,
          .waitWorkers = false,
          .masterListenFd = fcntl(listener.get(), F_DUPFD_CLOEXEC, 0)});
}

const c10::intrusive_ptr<c10d::ProcessGroup>& Membership::group() {
  const std::scoped_lock lock(mutex_);
  if (group_) return group_;
  const Cluster& place = options_.place;
  // Some backends hold their milliseconds in 32 bits.
  const milliseconds timeout = absl::ToChronoMilliseconds(
      std::clamp(options_.timeout, absl::Milliseconds(1), absl::Hours(500)));
  store_ = options_.store_file.empty()
               ? JoinMaster(place, options_.meeting, timeout)
               : OpenRendezvousStore(options_.store_file, timeout);
  AwaitEveryone(*store_, place, timeout);

  GroupOptions group{.name = "world",
                     .global_ranks = std::vector<uint64_t>(place.world_size),
                     .rank = place.rank,
                     .device = options_.device,
                     .timeout = timeout,
                     .checked = options_.checked};
  std::iota(group.global_ranks.begin(), group.global_ranks.end(), 0);
  const bool loopback = IsLoopback(place.master_address);
  if (options_.device.is_cuda()) {
    if (loopback) setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
    c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(options_.device);
    return group_ = ConnectNccl(store_, group);
  }
  if (!loopback) {
    group.interface =
        absl::NullSafeStringView(std::getenv("GLOO_SOCKET_IFNAME"));
    group.address = OwnAddress(*store_, place);
  }
  group_ = ConnectGloo(store_, group);
  // A rank that exits while a peer is still connecting would hang it.
  Unwrap(group_->getDefaultBackend())->barrier()->wait();
  return group_;
}

StorePtr Membership::store() {
  group();
  return c10::make_intrusive<c10d::PrefixStore>("user", store_);
}

void Membership::Leave(bool orderly) {
  const std::scoped_lock lock(mutex_);
  if (!store_ && !orderly && !options_.store_file.empty()) {
    OpenRendezvousStore(options_.store_file, c10d::Store::kDefaultTimeout)
        ->set(kEveryone,
              absl::StrCat("connection closed by rank ", options_.place.rank,
                           ", which never asked for its group"));
  }
  if (!group_ || !options_.device.is_cuda()) return;
  orderly ? group_->shutdown() : group_->abort();
}

}  // namespace lockstep::internal::inline groups
