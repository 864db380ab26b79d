#include "lockstep/harness/protocol.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lockstep/check/bytes.h"

namespace lockstep::internal {
namespace {

// Those fields of an Assignment that are no text.
struct PlainAssignment {
  int rank;
  int world_size;
  Backend backend;
  bool group;
  int threads;
  uint64_t seed;
  int64_t longest_life_ms;
  int supervisor;
  bool await_debugger;
  Script script;
};

}  // namespace

std::filesystem::path SharedDirIn(const std::filesystem::path& test_dir) {
  return test_dir / "shared";
}

bool SendAssignment(const Channel& channel, const Assignment& assignment,
                    const SharedFiles& files) {
  const PlainAssignment plain{
      assignment.rank,
      assignment.world_size,
      assignment.backend,
      assignment.group,
      assignment.threads,
      assignment.seed,
      absl::ToInt64Milliseconds(assignment.longest_life),
      assignment.supervisor,
      assignment.await_debugger,
      assignment.script};
  std::vector<int> fds = {files.journal.get()};
  if (files.board.valid()) fds.push_back(files.board.get());
  return channel.Send(
      kAssignment, std::ssize(fds),
      {assignment.test, assignment.dir.native(), ToBytes(plain)}, fds);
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

  std::optional<PlainAssignment> plain =
      FromBytes<PlainAssignment>(message->text(2));
  if (!plain) return absl::DataLossError("the assignment is damaged");
  return Assignment{.test = std::string(message->text(0)),
                    .rank = plain->rank,
                    .world_size = plain->world_size,
                    .backend = plain->backend,
                    .group = plain->group,
                    .threads = plain->threads,
                    .seed = plain->seed,
                    .longest_life = absl::Milliseconds(plain->longest_life_ms),
                    .dir = message->text(1),
                    .supervisor = plain->supervisor,
                    .await_debugger = plain->await_debugger,
                    .script = std::move(plain->script)};
}

}  // namespace lockstep::internal
