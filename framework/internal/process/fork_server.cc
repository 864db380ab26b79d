#include "lockstep/internal/process/fork_server.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <optional>
#include <utility>
#include <variant>

#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/process/fork_server_loop.h"
#include "lockstep/internal/process/self_exec.h"
#include "lockstep/internal/process/shm_ledger.h"

namespace lockstep::internal::inline process {
namespace {

// The server has little to do. It is this slow only if it is stopped, or if a
// child is stuck in the kernel.
constexpr absl::Duration kTimeLimit = absl::Seconds(10);

constexpr std::string_view kRole = "FORK_SERVER";

// Otherwise every child would write the buffered text again.
void FlushOutput() {
  std::cout.flush();
  std::fflush(nullptr);
}

absl::Status ServerGone() {
  return absl::UnavailableError("the fork server died");
}

// Returns a file descriptor that becomes readable when the process ends.
Fd OpenPidFd(pid_t pid) {
  constexpr int kPidFdOpen = 434;  // Older headers lack SYS_pidfd_open.
  return Fd(static_cast<int>(syscall(kPidFdOpen, pid, 0)));
}

// Uses `pidfd` if it is valid, because the id of a process that is not our
// child may have been reused.
void SendSignal(pid_t pid, const Fd& pidfd, int signal) {
  constexpr int kPidFdSendSignal = 424;
  if (pidfd.valid()) {
    syscall(kPidFdSendSignal, pidfd.get(), signal, nullptr, 0);
  } else {
    kill(pid, signal);
  }
}

bool AdoptsOrphans() {
  int subreaper = 0;
  prctl(PR_GET_CHILD_SUBREAPER, &subreaper);
  return getpid() == 1 || subreaper != 0;
}

// The main function of the process between an owner and its hidden grandchild.
[[noreturn]] void OutliveChild(pid_t child) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  // It must keep no connection open, and no pipe that somebody reads to its
  // end.
  for (const int fd : OpenDescriptors()) close(fd);
  waitpid(child, nullptr, 0);
  _exit(0);
}

// Like fork(), but our wait() does not see the child. An intermediate process
// forks it and exits at once, so that it becomes an orphan.
//
// If we adopt orphans, as a container's first process does, the child would
// come back to us. In that case the intermediate process stays, and `between`
// is set to its id. It is cloned without an exit signal, which hides it from a
// wait() without __WALL.
pid_t ForkOrphan(pid_t& between) {
  absl::StatusOr<Pipe> pipe = MakePipe();
  if (!pipe.ok()) return -1;
  const bool stays = AdoptsOrphans();
  between =
      stays ? static_cast<pid_t>(syscall(SYS_clone, 0, 0, 0, 0, 0)) : fork();
  if (between < 0) return -1;
  pid_t result = -EAGAIN;  // The orphan's id, or minus an errno.
  if (between == 0) {
    result = fork();
    if (result == 0) return 0;
    if (result < 0) result = -errno;
    const bool told = write(pipe->write_end.get(), &result, sizeof(result)) > 0;
    if (stays && result > 0) OutliveChild(result);
    _exit(told ? 0 : 1);
  }
  pipe->write_end.Reset();
  // The wait has a deadline because clone(), unlike fork(), may copy a malloc
  // lock that another thread holds.
  pollfd answer{.fd = pipe->read_end.get(), .events = POLLIN};
  const absl::Duration deadline = Uptime() + kTimeLimit;
  while (answer.revents == 0 && Uptime() < deadline)
    PollUntil({&answer, 1}, deadline);
  if (answer.revents != 0)
    TEMP_FAILURE_RETRY(read(answer.fd, &result, sizeof(result)));
  if (result < 0) kill(between, SIGKILL);
  if (result < 0 || !stays) {
    TEMP_FAILURE_RETRY(waitpid(between, nullptr, __WALL));
    between = 0;
  }
  if (result > 0) return result;
  errno = -result;
  return -1;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ForkServer>> ForkServer::Start(
    const ChildMain& child_main, const std::filesystem::path& scratch_dir,
    Parentage parentage, Keeper keeper) {
  LOCKSTEP_ASSIGN_OR_RETURN(auto ends, Channel::MakePair());

  FlushOutput();

  Owner owner{.pid = getpid()};
  if (parentage == Parentage::kOrphan) owner.pidfd = OpenPidFd(owner.pid);
  const bool orphan = owner.pidfd.valid();
  pid_t between = 0;
  const pid_t pid = orphan ? ForkOrphan(between) : fork();
  if (pid < 0) {
    return absl::ErrnoToStatus(errno, "cannot start the fork server");
  }
  if (pid == 0) {
    ends.first.Close();
    if (keeper == Keeper::kOne) {
      owner = ForkUnderKeeper(std::move(owner), ends.second, scratch_dir);
    }
    ServeForks(std::move(owner), std::move(ends.second), child_main,
               scratch_dir);
  }
  owner.pidfd.Reset();
  return std::unique_ptr<ForkServer>(
      new ForkServer(pid, orphan ? OpenPidFd(pid) : Fd(), std::move(ends.first),
                     keeper, between));
}

absl::StatusOr<std::unique_ptr<ForkServer>> ForkServer::StartByExec(
    const std::vector<std::string>& arguments,
    const std::filesystem::path& scratch_dir) {
  LOCKSTEP_ASSIGN_OR_RETURN(auto ends, Channel::MakePair());
  const pid_t pid =
      ends.first.Send<to_server::Serve>({getpid(), scratch_dir}) ? fork() : -1;
  if (pid < 0) {
    return absl::ErrnoToStatus(errno, "cannot start the fork server");
  }
  if (pid == 0) {
    setpgid(0, 0);
    ResetInheritedState();
    ExecuteSelf(kRole, arguments, std::move(ends.second));
  }
  return std::unique_ptr<ForkServer>(
      new ForkServer(pid, Fd(), std::move(ends.first)));
}

void ForkServer::ServeIfExecuted(const ChildMain& child_main) {
  std::optional<Channel> channel = TakeChannelOf(kRole);
  if (!channel) return;
  const auto received = channel->Receive<to_server::Serve>();
  if (!received.ok()) _exit(EXIT_FAILURE);
  const to_server::Serve& serve = (*received)->message;
  FlushOutput();
  ServeForks({.pid = serve.owner}, *std::move(channel), child_main,
             serve.scratch_dir);
}

ForkServer::ForkServer(pid_t pid, Fd orphan, Channel channel, Keeper keeper,
                       pid_t between)
    : pid_(pid),
      between_(between),
      keeper_(keeper),
      orphan_(std::move(orphan)),
      channel_(std::move(channel)) {
  channel_.LimitSendTime(kTimeLimit);
}

ForkServer::~ForkServer() {
  // If the server is dead, somebody may have reaped it, and its id may have
  // been reused.
  if (!absl::IsUnavailable(KillAll())) {
    // A keeper must live to reap the server.
    if (keeper_ == Keeper::kOne) SendSignal(pid_, orphan_, SIGCONT);
    SendSignal(pid_, orphan_, keeper_ == Keeper::kOne ? SIGTERM : SIGKILL);
  }
  if (orphan_.valid()) {
    pollfd end{.fd = orphan_.get(), .events = POLLIN};
    PollUntil({&end, 1}, Uptime() + kTimeLimit);
    if (between_ != 0 && end.revents != 0)
      TEMP_FAILURE_RETRY(waitpid(between_, nullptr, __WALL));
  }
  // An orphan comes back to an owner that has begun to adopt orphans since.
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, orphan_.valid() ? WNOHANG : 0));
  RemoveOpenMpRegistration(pid_);
}

absl::StatusOr<Child> ForkServer::StartChild(int id, std::string_view argument,
                                             Output output) {
  LOCKSTEP_ASSIGN_OR_RETURN(auto ends, Channel::MakePair());
  absl::StatusOr<Pipe> pipe = output == Output::kPiped ? MakePipe() : Pipe();
  if (!pipe.ok()) return pipe.status();
  int out = STDOUT_FILENO;
  int err = STDERR_FILENO;
  if (output == Output::kPiped) {
    fcntl(pipe->read_end.get(), F_SETFL, O_NONBLOCK);
    out = err = pipe->write_end.get();
  }

  if (!channel_.Send<to_server::Message>(
          to_server::StartChild{id, std::string(argument)},
          {ends.second.fd(), out, err})) {
    return absl::ErrnoToStatus(errno, "cannot reach the fork server");
  }
  return Child{.channel = std::move(ends.first),
               .output = std::move(pipe->read_end)};
}

void ForkServer::Signal(absl::Span<const int> ids, int signal) {
  // If the server is gone, so are the children, and TakeEnds() will say so.
  channel_.Send<to_server::Message>(
      to_server::SignalChildren{{ids.begin(), ids.end()}, signal});
}

void ForkServer::CloseInFork() {
  channel_.Close();
  orphan_.Reset();
}

absl::StatusOr<std::vector<ChildEnd>> ForkServer::TakeEnds() {
  std::vector<ChildEnd> ends;
  while (true) {
    const auto received =
        channel_.Receive<to_owner::Message>(absl::ZeroDuration());
    if (!received.ok() && ends.empty()) return ServerGone();
    if (!received.ok() || !*received) return ends;
    if (const auto* end = std::get_if<ChildEnd>(&(*received)->message)) {
      ends.push_back(*end);
    }
  }
}

absl::StatusOr<std::vector<pid_t>> ForkServer::Remaining() {
  LOCKSTEP_ASSIGN_OR_RETURN(
      const auto reply, Ask<to_owner::Remaining>(to_server::ListRemaining()));
  return reply.pids;
}

absl::Status ForkServer::KillAll() {
  return Ask<to_owner::AllGone>(to_server::KillAll()).status();
}

template <typename Reply>
absl::StatusOr<Reply> ForkServer::Ask(const to_server::Message& request) {
  const absl::Duration deadline = Uptime() + kTimeLimit;
  if (answers_ && !channel_.Send<to_server::Message>(request) &&
      errno != EAGAIN) {
    return ServerGone();
  }
  while (answers_) {
    const auto received = channel_.Receive<to_owner::Message>(deadline);
    if (!received.ok()) return ServerGone();
    answers_ = received->has_value();
    if (!answers_) break;
    if (const auto* reply = std::get_if<Reply>(&(*received)->message))
      return *reply;
  }
  return absl::DeadlineExceededError(
      "a process outlived SIGKILL, or the fork server is stopped");
}

}  // namespace lockstep::internal::inline process
