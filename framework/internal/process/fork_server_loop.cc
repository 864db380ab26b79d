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
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "lockstep/internal/base/kernel_hints.h"

namespace lockstep::internal::inline process {
namespace {

// So many ids fit in a message.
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
        replies_.push_back({.type = kAllGone});
        killing_ = false;
      }
      SendReplies();
    }
  }

  // Needs no /proc.
  void KillKnown() const {
    for (const auto& [pid, id] : ids_) kill(pid, SIGKILL);
  }

 private:
  struct Reply {
    ForkServerMessage type;
    int64_t id = 0;
    std::string text;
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
      if (request->type == kListRemaining) ListRemaining();
      if (request->type == kPackHeap) PackHeapForForks();
    }
  }

  void StartChild(Message& request) {
    // The kernel drops descriptors for which we have no room.
    errno = EMFILE;
    const pid_t server = getpid();
    const pid_t pid = request.fds.size() == 3 ? fork() : -1;
    if (pid == 0) BecomeChild(server, request);
    if (pid < 0) {
      replies_.push_back({.type = kChildNotStarted,
                          .id = request.number,
                          .text = absl::StrCat(errno)});
      return;
    }
    ids_[pid] = request.number;
  }

  [[noreturn]] void BecomeChild(pid_t server, Message& request) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != server) _exit(EXIT_FAILURE);
    channel_.Close();
    reaper_.Leave();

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

  bool Reap() {
    return reaper_.Reap([&](pid_t pid, int status) {
      if (const auto child = ids_.extract(pid)) {
        replies_.push_back({.type = kChildEnded,
                            .id = child.mapped(),
                            .text = absl::StrCat(status)});
      }
    });
  }

  void ListRemaining() {
    std::vector<pid_t> pids;
    if (Reap()) pids = OwnChildren();
    pids.resize(std::min(pids.size(), kMaxListed));
    replies_.push_back({.type = kRemaining, .text = absl::StrJoin(pids, " ")});
  }

  void SendReplies() {
    while (!replies_.empty() &&
           channel_.Send(replies_.front().type, replies_.front().id,
                         {replies_.front().text})) {
      replies_.pop_front();
    }
  }

  Reaper& reaper_;
  Channel channel_;
  const ChildMain& child_main_;
  std::map<pid_t, int64_t> ids_;
  std::deque<Reply> replies_;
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
  const Fd dismissals = SignalFd(SIGTERM);
  pollfd dismissal{.fd = dismissals.get(), .events = POLLIN};
  bool serves = server > 0;
  while (serves && dismissal.revents == 0 && reaper.Wait(dismissal)) {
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
