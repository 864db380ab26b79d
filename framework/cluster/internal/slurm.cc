#include "lockstep/cluster/internal/slurm.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <fstream>
#include <numeric>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lockstep/cluster/internal/host_list.h"

namespace lockstep::internal::inline cluster {
namespace {

// This is from slurm.h. The batch and interactive steps have higher ids.
constexpr int64_t kLastNormalStep = 0xfffffff0;
constexpr int64_t kLastId = 0xffffffff;

// These ports are below the range that Linux uses for outgoing connections.
constexpr int kFirstPort = 15000;
constexpr int kPorts = 14000;

// Slurm prints a step's id as unsigned in some places and as signed in others,
// so the batch step is both 4294967291 and -5.
std::optional<uint32_t> Step(VariableReader& reader) {
  const auto step =
      reader.InRange({"SLURM_STEP_ID", "SLURM_STEPID"}, INT32_MIN, kLastId);
  if (!step) return std::nullopt;
  return static_cast<uint32_t>(step->value);
}

bool IgnoresCtrlZ(pid_t pid) {
  std::ifstream status(absl::StrCat("/proc/", pid, "/status"));
  for (std::string line; std::getline(status, line);) {
    std::string_view mask = line;
    uint64_t ignored = 0;
    if (absl::ConsumePrefix(&mask, "SigIgn:") &&
        absl::SimpleHexAtoi(mask, &ignored))
      return (ignored >> (SIGTSTP - 1) & 1) != 0;
  }
  return false;
}

// Whether the task is the shell of `srun --pty bash`. The variables alone
// cannot tell, as the tasks of an srun that is typed in that shell inherit
// SLURM_PTY_PORT. But Slurm makes a task the leader of a session only if it has
// a terminal, and a shell ignores SIGTSTP only if it is interactive.
bool IsAnInteractiveShell(VariableReader& reader) {
  if (!reader.Has({"SLURM_PTY_PORT"})) return false;
  const auto task = reader.InRange({"SLURM_TASK_PID"}, 1, INT32_MAX);
  if (!task) return false;
  const auto pid = static_cast<pid_t>(task->value);
  return getsid(pid) == pid && IgnoresCtrlZ(pid);
}

// Expands "2(x3),1" to {2, 2, 2, 1}. Returns nullopt if `text` is malformed.
std::optional<std::vector<int>> ExpandCounts(std::string_view text) {
  std::vector<int> counts;
  for (const std::string_view item : absl::StrSplit(text, ',')) {
    const size_t mark = item.find("(x");
    std::string_view repeat =
        mark == std::string_view::npos ? "1)" : item.substr(mark + 2);
    repeat = absl::StripAsciiWhitespace(repeat);
    int count;
    uint32_t times;
    if (!absl::SimpleAtoi(item.substr(0, mark), &count) || count < 0 ||
        !absl::ConsumeSuffix(&repeat, ")") ||
        !absl::SimpleAtoi(repeat, &times) || times == 0 ||
        counts.size() + times > kMaxHosts) {
      return std::nullopt;
    }
    counts.insert(counts.end(), times, count);
  }
  return counts;
}

// Sets the number of nodes to `count`, or reports an error if another variable
// has given a different number.
void NoteNodes(VariableReader& reader, const std::string& name, size_t count,
               Placement& placement) {
  const Named<int> nodes = {"the number of nodes in " + name,
                            static_cast<int>(count)};
  if (placement.nodes && placement.nodes->value != nodes.value) {
    reader.AddError(
        absl::StrCat(Show(*placement.nodes), " contradicts ", Show(nodes)));
  }
  if (!placement.nodes) placement.nodes = nodes;
}

void ReadHosts(VariableReader& reader, Placement& placement) {
  const auto list = reader.Text(
      {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"});
  if (!list) return;
  const auto hosts = ExpandHostList(list->value);
  if (!hosts.ok()) {
    return reader.AddError(absl::StrCat(
        list->name, " is no host list: ", hosts.status().message()));
  }
  NoteNodes(reader, list->name, hosts->size(), placement);
  if (hosts->size() > 1) placement.address = hosts->front();
}

void ReadTasksPerNode(VariableReader& reader, Placement& placement) {
  const auto text =
      reader.Text({"SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"});
  if (!text) return;
  const std::optional<std::vector<int>> counts = ExpandCounts(text->value);
  if (!counts) {
    return reader.AddError(absl::StrCat(text->name, " is \"",
                                        absl::CEscape(text->value),
                                        "\", and must read like 2(x3),1"));
  }
  NoteNodes(reader, text->name, counts->size(), placement);
  const int64_t sum = std::reduce(counts->begin(), counts->end(), int64_t{0});
  if (placement.world_size && sum != placement.world_size->value) {
    reader.AddError(absl::StrCat(text->name, " adds up to ", sum,
                                 ", which contradicts ",
                                 Show(*placement.world_size)));
  }
  if (placement.node_rank && placement.node_rank->value < std::ssize(*counts)) {
    placement.local_world_size = {"this node's count in " + text->name,
                                  (*counts)[placement.node_rank->value]};
  }
}

}  // namespace

bool IsSlurmTask(VariableReader& reader) {
  if (!reader.Has({"SLURM_PROCID"}) || IsAnInteractiveShell(reader)) {
    return false;
  }
  if (reader.Has({"SLURM_STEP_ID", "SLURM_STEPID"}))
    return Step(reader).value_or(0) <= kLastNormalStep;
  const auto is = [&](std::string_view name, std::string_view value) {
    const auto text = reader.Text({name});
    return text && absl::AsciiStrToLower(text->value) == value;
  };
  return !is("ENVIRONMENT", "batch") && !is("SLURM_JOB_NAME", "interactive") &&
         !is("SLURM_JOB_NAME", "bash");
}

Placement ReadSlurm(VariableReader& reader) {
  Placement placement{
      .rank = reader.Index({"SLURM_PROCID"}),
      .world_size = reader.Count(
          {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"}),
      .local_rank = reader.Index({"SLURM_LOCALID"}),
      .node_rank = reader.Index({"SLURM_NODEID"}),
      .nodes = reader.Count(
          {"SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"})};
  ReadHosts(reader, placement);
  ReadTasksPerNode(reader, placement);
  if (const auto job =
          reader.InRange({"SLURM_JOB_ID", "SLURM_JOBID"}, 0, kLastId)) {
    // Neighbouring jobs and the steps of one job get different ports.
    constexpr int64_t kStepStride = 1009;
    placement.port = static_cast<int>(
        kFirstPort +
        (job->value + Step(reader).value_or(0) * kStepStride) % kPorts);
  }
  return placement;
}

}  // namespace lockstep::internal::inline cluster
