#include "lockstep/harness/internal/common/rank_environment.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/cluster/cluster.h"
#include "lockstep/internal/ipc/address.h"

namespace lockstep::internal::inline harness {
namespace {

constexpr std::string_view kLaunchersPrefixes[] = {
    // Slurm and MPI.
    "SLURM_", "SLURMD_", "OMPI_", "PMI_", "PMIX_", "MV2_COMM_", "MPI_LOCAL",
    "PALS_",
    // torchrun.
    "TORCHELASTIC_", "PET_"};

constexpr std::string_view kLaunchersNames[] = {
    // torchrun and Lightning.
    "RANK",         "WORLD_SIZE",      "LOCAL_RANK",      "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",  "MASTER_PORT",     "GROUP_RANK",      "GROUP_WORLD_SIZE",
    "ROLE_NAME",    "ROLE_RANK",       "ROLE_WORLD_SIZE", "NODE_RANK",
    "NCCL_COMM_ID", "LOCKSTEP_CLUSTER"};

// A test program that a rank starts would otherwise act on these variables.
constexpr std::string_view kRunnersPrefixes[] = {"GTEST_SHARD_", "TEST_SHARD_"};
constexpr std::string_view kRunnersNames[] = {
    "GTEST_TOTAL_SHARDS",     "TEST_TOTAL_SHARDS",
    "GTEST_FILTER",           "TESTBRIDGE_TEST_ONLY",
    "GTEST_OUTPUT",           "XML_OUTPUT_FILE",
    "GTEST_STREAM_RESULT_TO", "TEST_PREMATURE_EXIT_FILE",
    "LOCKSTEP_SELECT"};

void Unset(absl::Span<const std::string_view> names,
           absl::Span<const std::string_view> prefixes) {
  const EnvironmentVariables variables = ProcessVariables();
  for (const std::string& name : std::views::keys(variables)) {
    if (std::ranges::count(names, name) > 0 ||
        std::ranges::any_of(prefixes, [&](std::string_view prefix) {
          return name.starts_with(prefix);
        })) {
      unsetenv(name.c_str());
    }
  }
}

}  // namespace

std::string VariableBlock(
    const std::vector<std::pair<std::string, std::string>>& variables) {
  std::string block;
  for (const auto& [name, value] : variables) {
    absl::StrAppend(&block, name, "=", value);
    block += '\0';
  }
  return block;
}

std::string RankVariables(const Assignment& assignment, int master_port) {
  const RankPlacement& placement = assignment.placement;
  std::vector<std::pair<std::string, std::string>> variables;
  const auto set = [&](std::string_view name, const auto& value) {
    variables.emplace_back(name, absl::StrCat(value));
  };
  set("RANK", assignment.rank);
  set("WORLD_SIZE", assignment.world_size);
  // Code picks its GPU by LOCAL_RANK, but ranks that share one still need to
  // tell each other apart by it.
  set("LOCAL_RANK", placement.local_rank);
  set("LOCAL_WORLD_SIZE", placement.local_size);
  set("MASTER_ADDR", placement.master);
  set("MASTER_PORT", master_port);
  if (placement.nodes > 0) {
    set("GROUP_RANK", placement.node);
    set("GROUP_WORLD_SIZE", placement.nodes);
  }
  const bool loopback = IsLoopback(placement.address);
  const std::string interface =
      loopback ? "lo" : InterfaceOf(placement.address);
  for (const char* name :
       {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"}) {
    if (loopback || (std::getenv(name) == nullptr && !interface.empty()))
      set(name, interface);
  }
  if (assignment.backend == Backend::kNcclOneGpu) {
    // NCCL refuses two ranks on one GPU only if it takes them to be on one
    // host.
    set("NCCL_HOSTID", absl::StrCat("lockstep-rank-", assignment.rank));
    // These would listen on a fixed port, use the network, and fill the GPU.
    set("NCCL_RAS_ENABLE", 0);
    set("NCCL_IB_DISABLE", 1);
    set("NCCL_MAX_CTAS", 2);
  }
  set("OMP_NUM_THREADS", assignment.threads);
  set("MKL_NUM_THREADS", assignment.threads);
  return VariableBlock(variables);
}

void ForgetLauncher() { Unset(kLaunchersNames, kLaunchersPrefixes); }

void EnterRankEnvironment(std::string_view variables) {
  ForgetLauncher();
  Unset(kRunnersNames, kRunnersPrefixes);
  for (const std::string_view entry :
       absl::StrSplit(variables, '\0', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    setenv(parts.first.c_str(), parts.second.c_str(), /*replace=*/1);
  }
}

}  // namespace lockstep::internal::inline harness
