#include "lockstep/groups/nccl_on_cpu.h"

#include <cstdlib>
#include <set>
#include <stdexcept>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/groups/checked.h"
#include "lockstep/groups/internal/connect/safe_gloo.h"
#include "lockstep/groups/internal/nccl_on_cpu/backend.h"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"

namespace lockstep {
namespace internal::inline groups {
namespace {

// The members' n-th groups of one name on a store get the same prefix.
c10::intrusive_ptr<c10d::Store> UnusedPartOf(
    const c10::intrusive_ptr<c10d::Store>& store, const std::string& name,
    int rank) {
  const std::string prefix = absl::StrCat("lockstep/", name, "/");
  const int64_t number =
      store->add(absl::StrCat(prefix, "groups_of/", rank), 1);
  return c10::make_intrusive<c10d::PrefixStore>(absl::StrCat(prefix, number),
                                                store);
}

// Returns the world ranks of the members, or none unless each is a different
// rank of a checked test.
std::vector<int> ExchangeWorldRanks(c10d::Store& store, int rank, int size) {
  const auto key = [](int member) {
    return absl::StrCat("world_rank/", member);
  };
  const Recorder* const recorder = ActiveRecorder();
  store.set(key(rank), absl::StrCat(recorder ? recorder->rank() : -1));
  std::vector<int> ranks(size);
  for (int i = 0; i < size; ++i) ranks[i] = std::stoi(store.get_to_str(key(i)));
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (distinct.size() < ranks.size() || distinct.contains(-1)) return {};
  return ranks;
}

}  // namespace
}  // namespace internal::inline groups

c10::intrusive_ptr<c10d::Backend> MakeNcclOnCpu(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    const NcclOnCpuOptions& options) {
  if (!store || rank < 0 || rank >= size) {
    throw std::invalid_argument(absl::StrCat(
        "lockstep::MakeNcclOnCpu() needs a store and a rank from 0 to size - "
        "1, and got ",
        store ? "" : "no store, ", "the rank ", rank, " and the size ", size));
  }
  const auto own_store = internal::UnusedPartOf(store, options.name, rank);
  const std::vector<int> ranks =
      internal::ExchangeWorldRanks(*own_store, rank, size);
  const auto gloo = internal::GlooOptions(
      "127.0.0.1",
      std::string(absl::NullSafeStringView(std::getenv("GLOO_SOCKET_IFNAME"))));
  gloo->timeout = absl::ToChronoMilliseconds(options.timeout);
  auto backend =
      internal::NewNcclOnCpu(own_store, rank, size, gloo, options.mode);
  return ranks.empty() ? backend : Checked(backend, options.name, ranks);
}

}  // namespace lockstep
