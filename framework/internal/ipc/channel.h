// Whole messages between two processes, in order.

#ifndef LOCKSTEP_INTERNAL_IPC_CHANNEL_H_
#define LOCKSTEP_INTERNAL_IPC_CHANNEL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

// The meaning of all fields but `time` is up to the two ends.
struct Message {
  int type = 0;
  int64_t number = 0;
  absl::Duration time;  // The sender's Uptime().
  std::vector<std::string> texts;
  std::vector<Fd> fds;

  // A text that was not sent reads as empty.
  std::string_view text(size_t index) const {
    return index < texts.size() ? texts[index] : std::string_view();
  }
};

class Channel {
 public:
  static constexpr size_t kMaxTexts = 8;
  static constexpr size_t kMaxFds = 4;
  // Of all texts of one message together.
  static constexpr size_t kMaxBytes = size_t{128} * 1024;

  // Both ends close on exec.
  static absl::StatusOr<std::pair<Channel, Channel>> MakePair();

  Channel() = default;
  explicit Channel(Fd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  bool open() const { return socket_.valid(); }
  void Close() { socket_.Reset(); }

  // Returns false, and sets errno, if the message was not sent. Blocks while
  // the peer's queue is full, unless LimitSendTime() was called. Safe in a
  // signal handler and from several threads at once.
  bool Send(int type, int64_t number = 0,
            absl::Span<const std::string_view> texts = {},
            absl::Span<const int> fds = {}) const;

  // After `limit`, Send() fails with EAGAIN.
  void LimitSendTime(absl::Duration limit);

  // Returns the next message, or nothing if none came before Uptime() reached
  // `deadline`. The error is OutOfRange once the peer has closed its end, and
  // DataLoss for bytes that are no message.
  absl::StatusOr<std::optional<Message>> Receive(
      absl::Duration deadline = absl::InfiniteDuration()) const;

 private:
  Fd socket_;
};

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_CHANNEL_H_
