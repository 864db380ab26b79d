#include "lockstep/process/fork_server_loop.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lockstep/process/private_dir.h"
#include "lockstep/process/proc_fs.h"
#include "lockstep/process/shm_ledger.h"

namespace lockstep::internal {
namespace {

// How long to wait for killed processes once the owner is gone.
constexpr absl::Duration kLastWait = absl::Seconds(2);

class Server {
 public:
  Server(Owner owner, Channel channel, const ChildMain& child_main)
      : owner_(std::move(owner)),
        channel_(std::move(channel)),
        child_main_(child_main) {
    // Apart from the owner's group, the server survives Ctrl-C to clean up.
    setpgid(0, 0);
    sigset_t signals;
    sigfillset(&signals);
    sigprocmask(SIG_SETMASK, &signals, &owner_mask_);
    // Where SIGCHLD is ignored, exit statuses are lost.
    const struct sigaction default_action = {};
    sigaction(SIGCHLD, &default_action, &owner_child_action_);

    // Orphans become our children, so none can hide from KillChildren().
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    // The channel stays open if the owner dies while a fork of it lives on.
    prctl(PR_SET_PDEATHSIG, SIGCHLD);
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    wake_ups_ = Fd(signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC));
    // The owner may itself be waiting to send, so replies wait in a queue.
    fcntl(channel_.fd(), F_SETFL, O_NONBLOCK);
  }

  void Serve() {
    while (wake_ups_.valid() &&
           (owner_.pidfd.valid() || getppid() == owner_.pid)) {
      const short events = replies_.empty() ? POLLIN : POLLIN | POLLOUT;
      pollfd fds[] = {{.fd = channel_.fd(), .events = events},
                      {.fd = wake_ups_.get(), .events = POLLIN},
                      {.fd = owner_.pidfd.get(), .events = POLLIN}};
      PollUntil(absl::MakeSpan(fds), absl::InfiniteDuration());
      if (fds[2].revents != 0 || !HandleRequests()) return;
      const bool any_left = Reap();
      if (killing_ && any_left) KillChildren();
      if (killing_ && !any_left) {
        replies_.push_back({.type = kAllGone});
        killing_ = false;
      }
      SendReplies();
    }
  }

  void KillEverything() {
    const absl::Duration deadline = Uptime() + kLastWait;
    pollfd wake_up{.fd = wake_ups_.get(), .events = POLLIN};
    while (Reap()) {
      KillChildren();
      if (!PollUntil({&wake_up, 1}, deadline)) return;
    }
  }

 private:
  struct Reply {
    ForkServerMessage type;
    int64_t id = 0;
    int value = 0;
  };

  // Returns false once the owner has closed the channel.
  bool HandleRequests() {
    while (true) {
      absl::StatusOr<std::optional<Message>> received =
          channel_.Receive(absl::ZeroDuration());
      if (!received.ok()) return false;
      std::optional<Message>& request = *received;
      if (!request) return true;
      if (request->type == kStartChild) StartChild(*request);
      if (request->type == kSignalChildren) SignalChildren(*request);
      if (request->type == kKillAll) killing_ = true;
    }
  }

  void StartChild(Message& request) {
    // The kernel drops descriptors for which we have no room.
    errno = EMFILE;
    const pid_t server = getpid();
    const pid_t pid = request.fds.size() == 3 ? fork() : -1;
    if (pid == 0) BecomeChild(server, request);
    if (pid < 0) {
      replies_.push_back(
          {.type = kChildNotStarted, .id = request.number, .value = errno});
      return;
    }
    ids_[pid] = request.number;
  }

  [[noreturn]] void BecomeChild(pid_t server, Message& request) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != server) _exit(EXIT_FAILURE);
    channel_.Close();
    wake_ups_.Reset();
    owner_.pidfd.Reset();

    // If the owner ran with a standard stream closed, ours may have its number.
    Channel channel(Fd(fcntl(request.fds[0].get(), F_DUPFD_CLOEXEC, 3)));
    {
      const Fd out(fcntl(request.fds[1].get(), F_DUPFD_CLOEXEC, 3));
      const Fd err(fcntl(request.fds[2].get(), F_DUPFD_CLOEXEC, 3));
      request.fds.clear();
      dup2(out.get(), STDOUT_FILENO);
      dup2(err.get(), STDERR_FILENO);
    }
    close(STDIN_FILENO);
    open("/dev/null", O_RDONLY);  // Takes the lowest number that is free.

    sigaction(SIGCHLD, &owner_child_action_, nullptr);
    sigprocmask(SIG_SETMASK, &owner_mask_, nullptr);
    child_main_(request.texts, std::move(channel));
    std::abort();
  }

  // Only a child not yet reaped is signalled, so its id cannot be another's.
  void SignalChildren(const Message& request) {
    std::map<int64_t, pid_t> pids;
    for (const auto& [pid, id] : ids_) pids[id] = pid;
    for (const std::string_view text : absl::StrSplit(request.text(0), ' ')) {
      int64_t id;
      if (absl::SimpleAtoi(text, &id) && pids.contains(id)) {
        kill(pids[id], static_cast<int>(request.number));
      }
    }
  }

  // Returns whether any child is left.
  bool Reap() {
    signalfd_siginfo ignored;
    while (read(wake_ups_.get(), &ignored, sizeof(ignored)) > 0) {
    }
    while (true) {
      int status;
      const pid_t pid = waitpid(-1, &status, WNOHANG | __WALL);
      if (pid <= 0) return pid == 0;
      RemoveOpenMpRegistration(pid);
      if (const auto child = ids_.extract(pid)) {
        replies_.push_back(
            {.type = kChildEnded, .id = child.mapped(), .value = status});
      }
    }
  }

  // Each death hands us the next generation, and wakes us to kill that.
  void KillChildren() {
    for (const auto& [pid, id] : ids_) kill(pid, SIGKILL);
    for (const pid_t pid : ChildrenOf(getpid())) {
      // Our /proc may be that of another pid namespace.
      siginfo_t info;
      if (waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0) {
        kill(pid, SIGKILL);
      }
    }
  }

  void SendReplies() {
    while (!replies_.empty() &&
           channel_.Send(replies_.front().type, replies_.front().id,
                         {absl::StrCat(replies_.front().value)})) {
      replies_.pop_front();
    }
  }

  Owner owner_;
  Channel channel_;
  const ChildMain& child_main_;
  sigset_t owner_mask_;
  struct sigaction owner_child_action_;
  Fd wake_ups_;
  std::map<pid_t, int64_t> ids_;
  std::deque<Reply> replies_;
  bool killing_ = false;
};

}  // namespace

void ServeForks(Owner owner, Channel channel, const ChildMain& child_main,
                const std::filesystem::path& scratch_dir) noexcept {
  const pid_t owner_pid = owner.pid;
  Server server(std::move(owner), std::move(channel), child_main);
  server.Serve();
  server.KillEverything();
  RemoveOpenMpRegistration(owner_pid);
  RemoveOpenMpRegistration(getpid());
  if (!scratch_dir.empty()) {
    ClearShmLedger(scratch_dir);
    RemoveTree(scratch_dir);
  }
  _exit(EXIT_SUCCESS);
}

}  // namespace lockstep::internal
