#include "lockstep/harness/internal/common/protocol.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lockstep/internal/base/bytes.h"

namespace lockstep::internal::inline harness {
namespace {

// An Assignment in types that ToBytes() takes.
struct PlainAssignment {
  std::string test;
  int rank;
  int world_size;
  Backend backend;
  bool group;
  int threads;
  uint64_t seed;
  bool same_seed;
  int64_t longest_life_ms;
  std::string dir;
  std::string common_dir;
  int supervisor;
  bool await_debugger;
  InjectionPlan injection_plan;
  RankPlacement placement;
  bool may_stay;
};

}  // namespace

uint64_t GeneratorSeed(const Assignment& assignment) {
  // The CPU's generator uses only the low 32 bits of a seed. An odd step makes
  // those differ for all ranks, and a large one keeps them away from seeds that
  // a test derives by hand, such as Seed() + Rank().
  constexpr uint64_t kStep = 0x9e3779b9;
  return assignment.seed + (assignment.same_seed ? 0 : assignment.rank * kStep);
}

std::string AssignmentBytes(const Assignment& assignment) {
  const Assignment& a = assignment;
  return ToBytes(PlainAssignment{
      a.test, a.rank, a.world_size, a.backend, a.group, a.threads, a.seed,
      a.same_seed, absl::ToInt64Milliseconds(a.longest_life), a.dir,
      a.common_dir, a.supervisor, a.await_debugger, a.injection_plan,
      a.placement, a.may_stay});
}

std::optional<Assignment> ParseAssignment(std::string_view bytes) {
  const std::optional<PlainAssignment> p = FromBytes<PlainAssignment>(bytes);
  if (!p) return std::nullopt;
  return Assignment{p->test,
                    p->rank,
                    p->world_size,
                    p->backend,
                    p->group,
                    p->threads,
                    p->seed,
                    p->same_seed,
                    absl::Milliseconds(p->longest_life_ms),
                    p->dir,
                    p->common_dir,
                    p->supervisor,
                    p->await_debugger,
                    p->injection_plan,
                    p->placement,
                    p->may_stay};
}

std::filesystem::path SharedDirIn(const std::filesystem::path& common_dir) {
  return common_dir / "shared";
}

bool SendAssignment(const Channel& channel, const Assignment& assignment,
                    const SharedFiles& files) {
  std::vector<int> fds = {files.journal.get()};
  if (files.table.valid()) fds.push_back(files.table.get());
  return channel.Send(kAssignment, std::ssize(fds),
                      {AssignmentBytes(assignment)}, fds);
}

absl::StatusOr<Assignment> ReceiveAssignment(const Channel& channel,
                                             SharedFiles& files) {
  absl::StatusOr<std::optional<Message>> received = channel.Receive();
  if (!received.ok()) return received.status();
  std::optional<Message>& message = *received;
  if (!message || message->type != kAssignment) {
    return absl::DataLossError("the first message is no assignment");
  }

  if (std::ssize(message->fds) != message->number) {
    return absl::ResourceExhaustedError("no file descriptor is free");
  }
  message->fds.resize(2);
  files = {std::move(message->fds[0]), std::move(message->fds[1])};

  std::optional<Assignment> assignment = ParseAssignment(message->text(0));
  if (!assignment) return absl::DataLossError("the assignment is damaged");
  return *std::move(assignment);
}

}  // namespace lockstep::internal::inline harness
