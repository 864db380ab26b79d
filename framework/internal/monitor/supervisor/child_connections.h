// Reads the messages, the output and the ends of the children of a ForkServer.

#ifndef LOCKSTEP_INTERNAL_MONITOR_SUPERVISOR_CHILD_CONNECTIONS_H_
#define LOCKSTEP_INTERNAL_MONITOR_SUPERVISOR_CHILD_CONNECTIONS_H_

#include <poll.h>
#include <unistd.h>

#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/internal/ipc/channel.h"
#include "lockstep/internal/process/fork_server.h"

namespace lockstep::internal::inline monitor {

// The event loop of a parent whose children send a `Message`. It polls every
// child's channel and output pipe together with the fork server, so no child
// blocks on a long message while the parent waits for another. A child's end is
// delivered only after all the messages that it had sent. There are no threads:
// the listener is called only from within these methods.
template <typename Message>
class ChildConnections {
 public:
  class Listener {
   public:
    virtual void OnMessage(int id, Received<Message> received) = 0;
    virtual void OnOutput(int /*id*/, std::string_view /*bytes*/) {}
    // `error` is OK if the child closed its channel, and otherwise says why we
    // have closed it.
    virtual void OnChannelClosed(int id, const absl::Status& error) = 0;
    virtual void OnEnd(const ChildEnd& end) = 0;
    // The fork server is gone, so no more ends will come.
    virtual void OnServerLost(const absl::Status& error) = 0;

   protected:
    ~Listener() = default;
  };

  Channel& Add(int id, Child child) {
    return (children_[id] = std::move(child)).channel;
  }

  // Returns a closed channel if there is no such child.
  const Channel& channel(int id) { return children_[id].channel; }

  // Waits until there are events, one of `other_fds` is readable, or Uptime()
  // reaches `until`. Then delivers the events that have arrived.
  void Await(ForkServer& server, const std::vector<int>& other_fds,
             absl::Duration until, Listener& listener) {
    std::vector<pollfd> fds;
    const auto watch = [&](int fd) {
      fds.push_back({.fd = fd, .events = POLLIN});
    };
    // poll() refuses more entries than the limit on open files, so the closed
    // ones are left out.
    // For each entry, the child's id and whether it is that child's output.
    std::vector<std::pair<int, bool>> sources;
    for (const auto& [id, child] : children_) {
      for (const bool is_output : {false, true}) {
        const int fd = is_output ? child.output.get() : child.channel.fd();
        if (fd < 0) continue;
        watch(fd);
        sources.emplace_back(id, is_output);
      }
    }
    for (const int fd : other_fds) watch(fd);
    watch(server_lost_ ? -1 : server.fd());
    if (!PollUntil(absl::MakeSpan(fds), until)) return;
    for (size_t i = 0; i < sources.size(); ++i) {
      if (fds[i].revents == 0) continue;
      const auto [id, is_output] = sources[i];
      is_output ? ReadOutput(id, listener) : ReadMessages(id, listener);
    }
    if (fds.back().revents != 0) ReadEnds(server, listener);
  }

  // The remaining methods deliver what has arrived, and do not block.

  void ReadMessages(int id, Listener& listener) {
    Channel& channel = children_[id].channel;
    for (int i = 0; i < kMessagesPerTurn && channel.open(); ++i) {
      auto received = channel.Receive<Message>(absl::ZeroDuration());
      if (!received.ok()) {
        const bool hung_up = absl::IsOutOfRange(received.status());
        channel.Close();
        return listener.OnChannelClosed(
            id, hung_up ? absl::OkStatus() : received.status());
      }
      if (!*received) return;
      listener.OnMessage(id, **std::move(received));
    }
  }

  void ReadOutput(int id, Listener& listener) {
    Fd& pipe = children_[id].output;
    for (int i = 0; i < kOutputReadsPerTurn && pipe.valid(); ++i) {
      char buffer[64 * 1024];
      const ssize_t size = read(pipe.get(), buffer, sizeof(buffer));
      if (size < 0) return;
      if (size == 0) return pipe.Reset();
      listener.OnOutput(id, std::string_view(buffer, size));
    }
  }

  void ReadAll(Listener& listener) {
    for (const auto& [id, child] : children_) {
      ReadMessages(id, listener);
      ReadOutput(id, listener);
    }
  }

 private:
  // A child that floods us gets this many reads before the others get their
  // turn. That is far more than a channel or a pipe holds, so one turn also
  // drains them.
  static constexpr int kMessagesPerTurn = 4096;
  static constexpr int kOutputReadsPerTurn = 32;

  void ReadEnds(ForkServer& server, Listener& listener) {
    const absl::StatusOr<std::vector<ChildEnd>> ends = server.TakeEnds();
    if (!ends.ok()) {
      server_lost_ = true;
      return listener.OnServerLost(ends.status());
    }
    for (const ChildEnd& end : *ends) {
      ReadMessages(end.id, listener);  // Its result may still be unread.
      listener.OnEnd(end);
    }
  }

  std::map<int, Child> children_;
  bool server_lost_ = false;
};

}  // namespace lockstep::internal::inline monitor

#endif  // LOCKSTEP_INTERNAL_MONITOR_SUPERVISOR_CHILD_CONNECTIONS_H_
