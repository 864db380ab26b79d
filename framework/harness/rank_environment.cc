#include "lockstep/harness/rank_environment.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kMisleadingPrefixes[] = {
    // Slurm and MPI.
    "SLURM_", "SLURMD_", "OMPI_", "PMI_", "PMIX_", "MV2_COMM_", "MPI_LOCAL",
    "PALS_",
    // torchrun.
    "TORCHELASTIC_", "PET_",
    // Shards.
    "GTEST_SHARD_", "TEST_SHARD_"};

constexpr std::string_view kMisleadingNames[] = {
    // torchrun and Lightning.
    "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK",
    "ROLE_WORLD_SIZE", "NODE_RANK", "NCCL_COMM_ID",
    // A GoogleTest program that a rank starts would act on these.
    "GTEST_TOTAL_SHARDS", "TEST_TOTAL_SHARDS", "GTEST_FILTER",
    "TESTBRIDGE_TEST_ONLY", "GTEST_OUTPUT", "XML_OUTPUT_FILE",
    "GTEST_STREAM_RESULT_TO", "TEST_PREMATURE_EXIT_FILE"};

}  // namespace

bool WouldMislead(std::string_view name) {
  return std::ranges::count(kMisleadingNames, name) > 0 ||
         std::ranges::any_of(kMisleadingPrefixes, [&](std::string_view prefix) {
           return name.starts_with(prefix);
         });
}

std::string RankVariables(
    const Assignment& assignment, int master_port,
    const std::vector<std::pair<std::string, std::string>>& own) {
  std::string block;
  const auto set = [&](std::string_view name, const auto& value) {
    absl::StrAppend(&block, name, "=", value);
    block += '\0';
  };
  set("RANK", assignment.rank);
  set("WORLD_SIZE", assignment.world_size);
  // Code picks its GPU by LOCAL_RANK, but ranks that share one still need to
  // tell each other apart by it.
  set("LOCAL_RANK", assignment.rank);
  set("LOCAL_WORLD_SIZE", assignment.world_size);
  set("MASTER_ADDR", "127.0.0.1");
  set("MASTER_PORT", master_port);
  set("GLOO_SOCKET_IFNAME", "lo");
  set("NCCL_SOCKET_IFNAME", "lo");
  set("TP_SOCKET_IFNAME", "lo");
  set("OMP_NUM_THREADS", assignment.threads);
  set("MKL_NUM_THREADS", assignment.threads);
  for (const auto& [name, value] : own) set(name, value);
  return block;
}

void EnterRankEnvironment(std::string_view variables) {
  std::vector<std::string> misleading;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('='));
    if (WouldMislead(name)) misleading.emplace_back(name);
  }
  for (const std::string& name : misleading) unsetenv(name.c_str());

  for (const std::string_view entry :
       absl::StrSplit(variables, '\0', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    setenv(parts.first.c_str(), parts.second.c_str(), /*replace=*/1);
  }
}

}  // namespace lockstep::internal
