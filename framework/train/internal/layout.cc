#include "lockstep/train/internal/layout.h"

#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace lockstep::internal::inline train {

Layout LayOut(Strategy strategy, int devices, std::optional<int> gpus,
              const Cluster& cluster) {
  const auto require = [&](bool holds, const auto&... problem) {
    if (holds) return;
    throw std::invalid_argument(
        absl::StrCat("the strategy ", NameOf(strategy), " ", problem...));
  };
  require(devices >= 1, "needs at least 1 device, and was given ", devices);
  require(strategy != Strategy::kDdpCpu || !gpus,
          "uses no GPU. Take ddp or ddp_spawn");
  require(strategy != Strategy::kSingle || devices == 1,
          "uses 1 device, and was given ", devices);

  Layout layout{.cluster = cluster, .devices = devices};
  const bool cpu_ranks_exist =
      strategy == Strategy::kDdpCpu && cluster.world_size > 1;
  if (strategy == Strategy::kDdp || cpu_ranks_exist) {
    const int here = cluster.local_world_size.value_or(cluster.world_size);
    require(devices == 1 || devices == here,
            "uses the ranks that exist, and this node has ", here, " for ",
            devices, " devices. Start one for each, or take ddp_spawn");
    layout.devices = 1;
  } else if (strategy == Strategy::kDdp2) {
    require(
        cluster.local_rank == 0 && cluster.local_world_size.value_or(1) == 1,
        "needs one rank on each node, and this node has more. Start them so, "
        "as with --ntasks-per-node=1, or take ddp");
  } else if (strategy != Strategy::kSingle) {
    layout.start = strategy == Strategy::kDdpFork ? StartMethod::kFork
                                                  : StartMethod::kSpawn;
    RequireAvailable(*layout.start);
  }
  if (!gpus) return layout;

  // With --gpus-per-task, a task sees only its own.
  const bool sees_own =
      cluster.kind == ClusterKind::kSlurm && *gpus == layout.devices;
  const int64_t first =
      sees_own ? 0 : int64_t{cluster.local_rank} * layout.devices;
  require(first + layout.devices <= *gpus, "needs ", first + layout.devices,
          first + layout.devices == 1 ? " GPU" : " GPUs",
          " on this node, and found ", *gpus,
          first == 0 ? ""
                     : absl::StrCat(". This is local rank ", cluster.local_rank,
                                    ": set LOCAL_RANK if that is wrong"));
  for (int i = 0; i < layout.devices; ++i)
    layout.gpus.push_back(static_cast<int>(first + i));
  return layout;
}

}  // namespace lockstep::internal::inline train
