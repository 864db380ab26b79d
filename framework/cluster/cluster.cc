#include "lockstep/cluster/cluster.h"

#include <unistd.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/cluster/internal/slurm.h"
#include "lockstep/cluster/internal/variables.h"

namespace lockstep {
namespace internal::inline cluster {
namespace {

constexpr int kLastPort = 65535;

Placement ReadTorchrun(VariableReader& reader) {
  return {.rank = reader.Index({"RANK"}),
          .world_size = reader.Count({"WORLD_SIZE"}),
          .local_rank = reader.Index({"LOCAL_RANK"}),
          .local_world_size = reader.Count({"LOCAL_WORLD_SIZE"}),
          .node_rank = reader.Index({"GROUP_RANK", "NODE_RANK"}),
          .nodes = reader.Count({"GROUP_WORLD_SIZE"})};
}

Placement ReadMpi(VariableReader& reader) {
  return {.rank = reader.Index(
              {"OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK"}),
          .world_size = reader.Count(
              {"OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE"}),
          .local_rank =
              reader.Index({"OMPI_COMM_WORLD_LOCAL_RANK",
                            "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"}),
          .local_world_size =
              reader.Count({"OMPI_COMM_WORLD_LOCAL_SIZE",
                            "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"})};
}

Placement Read(ClusterKind kind, VariableReader& reader) {
  if (kind == ClusterKind::kTorchrun) return ReadTorchrun(reader);
  return kind == ClusterKind::kSlurm ? ReadSlurm(reader) : ReadMpi(reader);
}

void CheckComplete(ClusterKind kind, const Placement& placement,
                   VariableReader& reader) {
  // The variables that each launcher must set, indexed by ClusterKind.
  constexpr std::pair<std::string_view, std::string_view> kNeeded[] = {
      {},
      {"RANK", "WORLD_SIZE"},
      {"SLURM_PROCID", "SLURM_NTASKS"},
      {"OMPI_COMM_WORLD_RANK or PMI_RANK", "OMPI_COMM_WORLD_SIZE or PMI_SIZE"}};
  const auto [rank, size] = kNeeded[static_cast<int>(kind)];
  if (placement.rank && placement.world_size) return;
  const Number& other = placement.rank ? placement.rank : placement.world_size;
  reader.AddError(
      absl::StrCat(placement.rank ? size : rank, " is not set",
                   other ? ", though " + Show(*other) + " is" : ""));
}

void CheckConsistent(const Placement& p, VariableReader& reader) {
  reader.RequireBelow(p.rank, p.world_size);
  reader.RequireBelow(p.local_rank, p.local_world_size);
  reader.RequireBelow(p.node_rank, p.nodes);
  reader.RequireBelow(p.local_rank, p.world_size);
  reader.RequireBelow(p.node_rank, p.world_size);
  reader.RequireAtMost(p.local_world_size, p.world_size);
  reader.RequireAtMost(p.nodes, p.world_size);
  if (p.nodes && p.nodes->value == 1) {
    reader.RequireAtMost(p.world_size, p.local_world_size);
    reader.RequireAtMost(p.rank, p.local_rank);
    reader.RequireAtMost(p.local_rank, p.rank);
  }
}

bool SpansNodes(const Placement& p) {
  if ((p.nodes && p.nodes->value > 1) ||
      (p.node_rank && p.node_rank->value > 0))
    return true;
  // Open MPI may number the ranks of its only node in another order.
  if (p.local_world_size)
    return p.local_world_size->value < p.world_size->value;
  return p.local_rank && p.local_rank->value != p.rank->value;
}

void ReadMaster(const Placement& placement, VariableReader& reader,
                Cluster& cluster) {
  if (const auto address = reader.Text({"MASTER_ADDR"})) {
    const std::string& host = address->value;
    const bool valid =
        std::ranges::count(host, ':') != 1 &&
        std::ranges::all_of(host, [](char c) {
          return absl::ascii_isalnum(c) || absl::StrContains("-._:%", c);
        });
    if (!valid) {
      reader.AddError(absl::StrCat(
          "MASTER_ADDR is \"", absl::CEscape(host),
          "\", and must be one host's name or address, without a port"));
    }
    cluster.master_address = host;
  } else if (placement.address) {
    cluster.master_address = *placement.address;
  } else if (SpansNodes(placement)) {
    reader.AddError(
        "MASTER_ADDR is not set, though the ranks are on several nodes. Set it "
        "to the host of rank 0");
  }
  const auto port = reader.InRange({"MASTER_PORT"}, 1, kLastPort);
  cluster.master_port = port ? static_cast<int>(port->value)
                             : placement.port.value_or(cluster.master_port);
}

std::optional<int> ValueOf(const Number& number) {
  return number ? std::optional(number->value) : std::nullopt;
}

ClusterKind OuterKind(VariableReader& reader) {
  // srun also sets PMI_RANK, so first look for variables that only MPI sets.
  if (reader.Has({"OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"})) {
    return ClusterKind::kMpi;
  }
  if (IsSlurmTask(reader)) return ClusterKind::kSlurm;
  return reader.Has({"MV2_COMM_WORLD_RANK", "PMI_RANK"}) ? ClusterKind::kMpi
                                                         : ClusterKind::kLocal;
}

ClusterKind DetectKind(VariableReader& reader) {
  if (reader.Has({"TORCHELASTIC_RUN_ID", "GROUP_RANK"})) {
    return ClusterKind::kTorchrun;
  }
  const ClusterKind outer = OuterKind(reader);
  if (outer == ClusterKind::kLocal) {
    const Number size = reader.Count({"WORLD_SIZE"});
    // Job scripts export WORLD_SIZE for the tasks that they go on to start.
    const bool expects_peers =
        size && size->value > 1 && !reader.Has({"SLURM_JOB_ID"});
    return reader.Has({"RANK"}) || expects_peers ? ClusterKind::kTorchrun
                                                 : outer;
  }

  // RANK is either a copy of the task's rank, or comes from a launcher that the
  // task runs.
  const Number rank = reader.Index({"RANK"});
  if (!rank) return outer;
  const Number size = reader.Count({"WORLD_SIZE"});
  const Placement task = Read(outer, reader);
  if (!task.rank || !task.world_size) return outer;
  if (size && size->value > task.world_size->value)
    return ClusterKind::kTorchrun;
  const auto require_equal = [&](const Number& own, const Number& tasks) {
    if (!own || own->value == tasks->value) return;
    reader.AddError(
        absl::StrCat(Show(*own), " contradicts ", Show(*tasks),
                     ". Unset RANK and WORLD_SIZE if they are left over"));
  };
  require_equal(rank, task.rank);
  require_equal(size, task.world_size);
  return outer;
}

}  // namespace
}  // namespace internal::inline cluster

EnvironmentVariables ProcessVariables() {
  EnvironmentVariables variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    variables.insert(std::pair<std::string, std::string>(
        absl::StrSplit(*entry, absl::MaxSplits('=', 1))));
  }
  return variables;
}

absl::StatusOr<Cluster> DetectCluster(const EnvironmentVariables& variables) {
  internal::VariableReader reader(variables);
  const ClusterKind kind = internal::DetectKind(reader);
  if (!reader.status().ok()) return reader.status();
  return ReadCluster(kind, variables);
}

absl::StatusOr<Cluster> ReadCluster(ClusterKind kind,
                                    const EnvironmentVariables& variables) {
  if (kind == ClusterKind::kLocal) {
    return Cluster{.local_world_size = 1, .node_rank = 0, .nodes = 1};
  }
  using internal::ValueOf;
  internal::VariableReader reader(variables);
  const internal::Placement placement = internal::Read(kind, reader);
  internal::CheckComplete(kind, placement, reader);
  if (!reader.status().ok()) return reader.status();
  internal::CheckConsistent(placement, reader);

  const int rank = placement.rank->value;
  Cluster cluster{
      .kind = kind,
      .rank = rank,
      .world_size = placement.world_size->value,
      .local_rank = ValueOf(placement.local_rank)
                        .value_or(internal::SpansNodes(placement) ? 0 : rank),
      .local_world_size = ValueOf(placement.local_world_size),
      .node_rank = ValueOf(placement.node_rank),
      .nodes = ValueOf(placement.nodes)};
  internal::ReadMaster(placement, reader, cluster);
  if (kind == ClusterKind::kTorchrun) {
    cluster.launcher_hosts_store = reader.Flag("TORCHELASTIC_USE_AGENT_STORE");
    cluster.restarts =
        ValueOf(reader.Index({"TORCHELASTIC_RESTART_COUNT"})).value_or(0);
  }
  if (!reader.status().ok()) return reader.status();
  return cluster;
}

}  // namespace lockstep
