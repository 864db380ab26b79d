// Sends messages between two machines over TCP, whole and in order.

#ifndef LOCKSTEP_INTERNAL_IPC_STREAM_H_
#define LOCKSTEP_INTERNAL_IPC_STREAM_H_

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

// The first error closes the stream permanently, but messages that arrived
// before it can still be read.
class Stream {
 public:
  static constexpr size_t kMaxBytes = size_t{1} << 30;

  // If the other machine's kernel does not respond for `timeout`, ours closes
  // the connection, even if it is idle.
  Stream(Fd socket, absl::Duration timeout);

  void SetTimeout(absl::Duration timeout);

  const Fd& socket() const { return socket_; }
  const absl::Status& status() const { return status_; }
  void Fail(const absl::Status& status);

  // Blocks while the peer accepts no data, for at most the timeout. It keeps
  // reading meanwhile, so both ends may send at once.
  void Send(std::string_view message);

  // Returns the next message if one has arrived, without blocking. A message
  // longer than `limit` is an error.
  std::optional<std::string> Next(size_t limit = kMaxBytes);

  // Whether a whole message is already buffered, which poll() would not report.
  bool HasNext() const;

  // The Uptime() at which the last bytes were read.
  absl::Duration last_heard() const { return last_heard_; }

 private:
  void Read();
  void Write(std::string_view bytes, int flags);
  std::optional<size_t> NextSize() const;

  Fd socket_;
  absl::Duration timeout_;
  absl::Status status_;
  std::string input_;
  size_t taken_ = 0;  // How many bytes of `input_` have been returned.
  absl::Duration last_heard_ = Uptime();
};

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_STREAM_H_
