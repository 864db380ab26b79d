#include "lockstep/internal/process/fork_server_loop.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/functional/overload.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline process {
namespace {

// This many process ids fit in one message.
constexpr size_t kMaxListed = 1000;

class Server {
 public:
  Server(Reaper& reaper, Channel channel, const ChildMain& child_main)
      : reaper_(reaper), channel_(std::move(channel)), child_main_(child_main) {
    // The owner may itself be waiting to send, so replies wait in a queue.
    fcntl(channel_.fd(), F_SETFL, O_NONBLOCK);
  }

  // Returns when the owner is gone.
  void Serve() {
    while (true) {
      const short events = replies_.empty() ? POLLIN : POLLIN | POLLOUT;
      pollfd requests{.fd = channel_.fd(), .events = events};
      if (!reaper_.Wait(requests) || !HandleRequests()) return;
      const bool any_left = Reap();
      if (killing_ && any_left) {
        KillKnown();
        KillChildren();
      }
      if (killing_ && !any_left) {
        replies_.emplace_back(to_owner::AllGone());
        killing_ = false;
      }
      SendReplies();
    }
  }

  // Kills the children that we started. Unlike KillChildren(), it needs no
  // /proc.
  void KillKnown() const {
    for (const auto& [pid, id] : ids_) kill(pid, SIGKILL);
  }

 private:
  // Returns false once the owner has closed the channel.
  bool HandleRequests() {
    while (true) {
      auto received =
          channel_.Receive<to_server::Message>(absl::ZeroDuration());
      if (!received.ok()) return false;
      if (!*received) return true;
      std::visit(
          absl::Overload{[&](const to_server::StartChild& start) {
                           StartChild(start, (*received)->fds);
                         },
                         [&](const to_server::SignalChildren& signal) {
                           SignalChildren(signal);
                         },
                         [&](to_server::KillAll) { killing_ = true; },
                         [&](to_server::ListRemaining) { ListRemaining(); }},
          (*received)->message);
    }
  }

  void StartChild(const to_server::StartChild& request, std::vector<Fd>& fds) {
    // The kernel drops the file descriptors for which we have no room.
    errno = EMFILE;
    const pid_t server = getpid();
    const pid_t pid = fds.size() == 3 ? fork() : -1;
    if (pid == 0) BecomeChild(server, request.argument, fds);
    if (pid > 0) {
      ids_[pid] = request.id;
      return;
    }
    const absl::Status error =
        absl::ErrnoToStatus(errno, "cannot start a process");
    replies_.emplace_back(
        ChildEnd{.id = request.id,
                 .time = Uptime(),
                 .start_error = std::string(error.message())});
  }

  [[noreturn]] void BecomeChild(pid_t server, std::string_view argument,
                                std::vector<Fd>& fds) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != server) _exit(EXIT_FAILURE);
    channel_.Close();
    reaper_.Leave();

    // If the owner ran with a standard stream closed, ours may have its number.
    Channel channel(Fd(fcntl(fds[0].get(), F_DUPFD_CLOEXEC, 3)));
    {
      const Fd out(fcntl(fds[1].get(), F_DUPFD_CLOEXEC, 3));
      const Fd err(fcntl(fds[2].get(), F_DUPFD_CLOEXEC, 3));
      fds.clear();
      dup2(out.get(), STDOUT_FILENO);
      dup2(err.get(), STDERR_FILENO);
    }
    close(STDIN_FILENO);
    open("/dev/null", O_RDONLY);  // Takes the lowest number that is free.

    child_main_(argument, std::move(channel));
    std::abort();
  }

  // Only children that we have not reaped are signalled, so no id can have been
  // reused.
  void SignalChildren(const to_server::SignalChildren& request) {
    std::map<int, pid_t> pids;
    for (const auto& [pid, id] : ids_) pids[id] = pid;
    for (const int id : request.ids) {
      if (pids.contains(id)) kill(pids[id], request.signal);
    }
  }

  // Returns whether any child is left.
  bool Reap() {
    return reaper_.Reap([&](pid_t pid, int status) {
      if (const auto child = ids_.extract(pid)) {
        replies_.emplace_back(
            ChildEnd{.id = child.mapped(),
                     .status = ExitStatus::FromWaitStatus(status),
                     .time = Uptime()});
      }
    });
  }

  void ListRemaining() {
    std::vector<pid_t> pids;
    if (Reap()) pids = OwnChildren();
    pids.resize(std::min(pids.size(), kMaxListed));
    replies_.emplace_back(to_owner::Remaining{std::move(pids)});
  }

  void SendReplies() {
    while (!replies_.empty() &&
           channel_.Send<to_owner::Message>(replies_.front())) {
      replies_.pop_front();
    }
  }

  Reaper& reaper_;
  Channel channel_;
  const ChildMain& child_main_;
  std::map<pid_t, int> ids_;
  std::deque<to_owner::Message> replies_;
  bool killing_ = false;
};

}  // namespace

Owner ForkUnderKeeper(Owner owner, Channel& channel,
                      const std::filesystem::path& scratch_dir) noexcept {
  Reaper reaper(std::move(owner));
  const pid_t keeper = getpid();
  const pid_t server = fork();
  if (server == 0) {
    reaper.Leave();
    return {.pid = keeper};
  }
  if (server < 0) std::perror("lockstep: cannot start the fork server");
  channel.Close();
  const Fd stop_signals = SignalFd(SIGTERM);
  pollfd stop_signal{.fd = stop_signals.get(), .events = POLLIN};
  bool serves = server > 0;
  while (serves && stop_signal.revents == 0 && reaper.Wait(stop_signal)) {
    reaper.Reap(
        [&](pid_t pid, int /*status*/) { serves = serves && pid != server; });
  }
  if (serves) kill(server, SIGKILL);
  reaper.CleanUpAndExit(scratch_dir);
}

void ServeForks(Owner owner, Channel channel, const ChildMain& child_main,
                const std::filesystem::path& scratch_dir) noexcept {
  Reaper reaper(std::move(owner));
  Server server(reaper, std::move(channel), child_main);
  server.Serve();
  server.KillKnown();
  reaper.CleanUpAndExit(scratch_dir);
}

}  // namespace lockstep::internal::inline process
