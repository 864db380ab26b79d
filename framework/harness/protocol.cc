#include "lockstep/harness/protocol.h"

#include <optional>
#include <sstream>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace lockstep::internal {

std::filesystem::path SharedDirIn(const std::filesystem::path& test_dir) {
  return test_dir / "shared";
}

bool SendAssignment(const Channel& channel, const Assignment& assignment,
                    const Fd& board) {
  const std::string numbers = absl::StrFormat(
      "%d %d %d %d %d %d %d", assignment.rank, assignment.world_size,
      static_cast<int>(assignment.backend), assignment.group,
      assignment.threads, assignment.seed,
      absl::ToInt64Milliseconds(assignment.longest_life));
  const std::vector<int> fds(board.valid() ? 1 : 0, board.get());
  return channel.Send(kAssignment, std::ssize(fds),
                      {assignment.test, assignment.dir.native(), numbers}, fds);
}

absl::StatusOr<Assignment> ReceiveAssignment(const Channel& channel,
                                             Fd& board) {
  absl::StatusOr<std::optional<Message>> received = channel.Receive();
  if (!received.ok()) return received.status();
  std::optional<Message>& message = *received;
  if (!message || message->type != kAssignment) {
    return absl::DataLossError("the first message is no assignment");
  }

  if (std::ssize(message->fds) != message->number) {
    return absl::ResourceExhaustedError("no file descriptor is free");
  }
  if (!message->fds.empty()) board = std::move(message->fds[0]);

  Assignment assignment{.test = std::string(message->text(0)),
                        .dir = message->text(1)};
  int backend = 0;
  int64_t milliseconds = 0;
  std::istringstream numbers{std::string(message->text(2))};
  numbers.imbue(std::locale::classic());
  numbers >> assignment.rank >> assignment.world_size >> backend >>
      assignment.group >> assignment.threads >> assignment.seed >> milliseconds;
  if (numbers.fail()) return absl::DataLossError("the assignment is damaged");
  assignment.backend = static_cast<Backend>(backend);
  assignment.longest_life = absl::Milliseconds(milliseconds);
  return assignment;
}

}  // namespace lockstep::internal
