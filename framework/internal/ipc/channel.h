// Sends whole messages between two processes of one machine, in order.
//
// A message is a struct that ToBytes() can serialize. The structs that may go
// in one direction form a std::variant, which both ends name:
//
//   using Request = std::variant<Start, Stop>;
//   near.Send<Request>(Start{.id = 1});
//   auto received = far.Receive<Request>();

#ifndef LOCKSTEP_INTERNAL_IPC_CHANNEL_H_
#define LOCKSTEP_INTERNAL_IPC_CHANNEL_H_

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

template <typename Message>
struct Received {
  Message message;
  absl::Duration time;  // The Uptime() at which it was sent.
  std::vector<Fd> fds;
};

class Channel {
 public:
  static constexpr size_t kMaxPieces = 4;
  static constexpr size_t kMaxFds = 4;
  static constexpr size_t kMaxBytes = size_t{128} * 1024;

  // Both ends close on exec.
  static absl::StatusOr<std::pair<Channel, Channel>> MakePair();

  Channel() = default;
  explicit Channel(Fd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  bool open() const { return socket_.valid(); }
  void Close() { socket_.Reset(); }

  // Returns false, and sets errno, if the message was not sent. Blocks while
  // the peer's queue is full, unless LimitSendTime() was called. Several
  // threads may send at once.
  template <typename Message>
  bool Send(const std::type_identity_t<Message>& message,
            absl::Span<const int> fds = {}) const {
    return SendBytes({ToBytes(message)}, fds);
  }

  // Like Send(), for the serialized message that `pieces` form together. It
  // allocates nothing, and is safe in a signal handler.
  bool SendBytes(absl::Span<const std::string_view> pieces,
                 absl::Span<const int> fds = {}) const;

  // Makes a Send() that has blocked for `limit` fail with EAGAIN.
  void LimitSendTime(absl::Duration limit);

  // Returns the next message, or nothing if none came before Uptime() reached
  // `deadline`. The error is OutOfRange once the peer has closed its end, and
  // DataLoss for bytes that are not a `Message`.
  template <typename Message>
  absl::StatusOr<std::optional<Received<Message>>> Receive(
      absl::Duration deadline = absl::InfiniteDuration()) const {
    Received<std::string> raw;
    const absl::StatusOr<bool> came = ReceiveBytes(deadline, raw);
    if (!came.ok()) return came.status();
    if (!*came) return std::nullopt;
    std::optional<Message> message = FromBytes<Message>(raw.message);
    if (!message) return StrayBytesError();
    return Received<Message>{*std::move(message), raw.time, std::move(raw.fds)};
  }

 private:
  static absl::Status StrayBytesError();

  // Returns false if nothing came before `deadline`.
  absl::StatusOr<bool> ReceiveBytes(absl::Duration deadline,
                                    Received<std::string>& raw) const;

  Fd socket_;
};

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_CHANNEL_H_
