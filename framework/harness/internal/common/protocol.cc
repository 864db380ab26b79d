#include "lockstep/harness/internal/common/protocol.h"

#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"

namespace lockstep::internal::inline harness {

uint64_t GeneratorSeed(const Assignment& assignment) {
  // The CPU's generator uses only the low 32 bits of a seed. An odd step makes
  // those differ for all ranks, and a large one keeps them away from seeds that
  // a test derives by hand, such as Seed() + Rank().
  constexpr uint64_t kStep = 0x9e3779b9;
  return assignment.seed + (assignment.same_seed ? 0 : assignment.rank * kStep);
}

std::filesystem::path SharedDirIn(const std::filesystem::path& common_dir) {
  return common_dir / "shared";
}

bool SendAssignment(const Channel& channel, const Assignment& assignment,
                    const SharedFiles& files) {
  std::vector<int> fds = {files.journal.get()};
  if (assignment.check_calls) fds.push_back(files.table.get());
  return channel.Send<Assignment>(assignment, fds);
}

absl::StatusOr<Assignment> ReceiveAssignment(const Channel& channel,
                                             SharedFiles& files) {
  auto received = channel.Receive<Assignment>();
  if (!received.ok()) return received.status();
  auto& [assignment, time, fds] = **received;
  if (fds.size() != (assignment.check_calls ? 2 : 1)) {
    return absl::ResourceExhaustedError("no file descriptor is free");
  }
  fds.resize(2);
  files = {std::move(fds[0]), std::move(fds[1])};
  return std::move(assignment);
}

bool to_supervisor::HasReplyChannel(const Message& message) {
  return std::holds_alternative<PortRequest>(message) ||
         std::holds_alternative<InjectionRequest>(message) ||
         std::holds_alternative<AwaitCase>(message) ||
         std::holds_alternative<AwaitFutures>(message);
}

}  // namespace lockstep::internal::inline harness
