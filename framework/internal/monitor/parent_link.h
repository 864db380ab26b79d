// A monitored child's end of the channel to its parent.

#ifndef LOCKSTEP_INTERNAL_MONITOR_PARENT_LINK_H_
#define LOCKSTEP_INTERNAL_MONITOR_PARENT_LINK_H_

#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/types/span.h"
#include "lockstep/internal/ipc/channel.h"
#include "lockstep/internal/monitor/child_messages.h"
#include "lockstep/internal/stacks/exception_text.h"

namespace lockstep::internal::inline monitor {

// Every method that sends ends the process if the parent cannot be reached,
// because a child that went on after its failure was lost could seem to pass.
// All methods are thread-safe.
class ParentLink {
 public:
  // When the link is lost, the child prints `lost_text`, which must be a
  // literal, and exits with `lost_status`.
  ParentLink(Channel channel, std::string_view lost_text, int lost_status)
      : channel_(std::move(channel)),
        lost_text_(lost_text),
        lost_status_(lost_status) {}

  const Channel& channel() const { return channel_; }

  // `Message` is a ChildMessage.
  template <typename Message>
  void Send(const std::type_identity_t<Message>& message,
            absl::Span<const int> fds = {}) const {
    if (!channel_.Send<Message>(message, fds)) ExitAsLost();
  }

  // Blocks until the parent sends a message.
  template <typename Message>
  Received<Message> Receive() const {
    auto received = channel_.Receive<Message>();
    if (!received.ok() || !*received) ExitAsLost();
    return **std::move(received);
  }

  // Sends an ExceptionThrown with the current stack, so call it from within the
  // throw.
  void SendException(const ExceptionText& exception) const;

  // Each of these sends a CrashReport. They allocate nothing, and are safe in a
  // signal handler.
  void SendFatalSignal(int signal) const;
  void SendRecovered() const;
  void SendFinalStack(std::string_view raw_stack) const;
  void SendRequestedStack(std::string_view raw_stack) const;
  void SendThreadStack(int thread, std::string_view raw_stack) const;
  void SendTerminated(std::string_view reason) const;
  void SendSanitizerReport(std::string_view summary) const;

  [[noreturn]] void ExitAsLost() const;

 private:
  // Sends a report of the same type as `empty`, whose one field has the given
  // bytes. The encoding is that of Send(), but nothing is allocated.
  void SendReport(const CrashReport& empty, std::string_view field,
                  std::string_view rest = {}) const;
  void SendTextReport(const CrashReport& empty, std::string_view text) const;

  const Channel channel_;
  const std::string_view lost_text_;
  const int lost_status_;
};

}  // namespace lockstep::internal::inline monitor

#endif  // LOCKSTEP_INTERNAL_MONITOR_PARENT_LINK_H_
