#include "lockstep/process/fork_server.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "lockstep/process/fork_server_loop.h"

namespace lockstep::internal {
namespace {

// The server has little to do, so only a stopped one is this slow, or one
// whose child is stuck in the kernel.
constexpr absl::Duration kPatience = absl::Seconds(10);

absl::Status ServerGone() {
  return absl::UnavailableError("the fork server died");
}

}  // namespace

absl::StatusOr<std::unique_ptr<ForkServer>> ForkServer::Start(
    const ChildMain& child_main, const std::filesystem::path& scratch_dir) {
  absl::StatusOr<std::pair<Channel, Channel>> ends = Channel::MakePair();
  if (!ends.ok()) return ends.status();

  // Otherwise every child would write the buffered text again.
  std::cout.flush();
  std::fflush(nullptr);

  const pid_t owner = getpid();
  const pid_t pid = fork();
  if (pid < 0) {
    return absl::ErrnoToStatus(errno, "cannot start the fork server");
  }
  if (pid == 0) {
    ends->first.Close();
    ServeForks(owner, std::move(ends->second), child_main, scratch_dir);
  }
  return std::unique_ptr<ForkServer>(
      new ForkServer(pid, std::move(ends->first)));
}

ForkServer::ForkServer(pid_t pid, Channel channel)
    : pid_(pid), channel_(std::move(channel)) {
  channel_.LimitSendTime(kPatience);
}

ForkServer::~ForkServer() {
  // If it is dead, somebody may have reaped it and its id may be another's.
  if (!absl::IsUnavailable(KillAll())) kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
}

absl::StatusOr<Child> ForkServer::StartChild(
    int id, absl::Span<const std::string_view> arguments) {
  absl::StatusOr<std::pair<Channel, Channel>> ends = Channel::MakePair();
  if (!ends.ok()) return ends.status();
  absl::StatusOr<Pipe> output = MakePipe();
  if (!output.ok()) return output.status();
  fcntl(output->read_end.get(), F_SETFL, O_NONBLOCK);

  if (!channel_.Send(kStartChild, id, arguments,
                     {ends->second.fd(), output->write_end.get()})) {
    return absl::ErrnoToStatus(errno, "cannot reach the fork server");
  }
  return Child{.channel = std::move(ends->first),
               .output = std::move(output->read_end)};
}

void ForkServer::Signal(absl::Span<const int> ids, int signal) {
  // If the server is gone, so are the children, and TakeEnds() will say so.
  channel_.Send(kSignalChildren, signal, {absl::StrJoin(ids, " ")});
}

absl::StatusOr<std::vector<ChildEnd>> ForkServer::TakeEnds() {
  std::vector<ChildEnd> ends;
  while (true) {
    const absl::StatusOr<std::optional<Message>> received =
        channel_.Receive(absl::ZeroDuration());
    if (!received.ok() && ends.empty()) return ServerGone();
    if (!received.ok()) return ends;
    const std::optional<Message>& message = *received;
    if (!message) return ends;

    int value = 0;
    if (!absl::SimpleAtoi(message->text(0), &value)) continue;
    absl::StatusOr<ExitStatus> status = ExitStatus::FromWaitStatus(value);
    if (message->type == kChildNotStarted) {
      status = absl::ErrnoToStatus(value, "cannot start a process");
    }
    ends.push_back({.id = static_cast<int>(message->number),
                    .status = status,
                    .time = message->time});
  }
}

absl::Status ForkServer::KillAll() {
  const absl::Duration deadline = Uptime() + kPatience;
  if (answers_ && !channel_.Send(kKillAll) && errno != EAGAIN) {
    return ServerGone();
  }
  while (answers_) {
    const absl::StatusOr<std::optional<Message>> received =
        channel_.Receive(deadline);
    if (!received.ok()) return ServerGone();
    const std::optional<Message>& message = *received;
    if (message && message->type == kAllGone) return absl::OkStatus();
    answers_ = message.has_value();
  }
  return absl::DeadlineExceededError(
      "a process outlived SIGKILL, or the fork server is stopped");
}

}  // namespace lockstep::internal
