// Whole messages between two machines, in order.

#ifndef LOCKSTEP_INTERNAL_IPC_STREAM_H_
#define LOCKSTEP_INTERNAL_IPC_STREAM_H_

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline ipc {

// The first error ends it for good, but what came before can still be read.
class Stream {
 public:
  static constexpr size_t kMaxBytes = size_t{1} << 30;

  // After `patience` without an answer from the other machine's kernel, ours
  // ends the connection, also one that is idle.
  Stream(Fd socket, absl::Duration patience);

  void SetPatience(absl::Duration patience);

  const Fd& socket() const { return socket_; }
  const absl::Status& status() const { return status_; }
  void Fail(const absl::Status& status);

  // Blocks while the peer takes nothing, for at most the patience. Reads
  // meanwhile, so both ends may send at once.
  void Send(std::string_view message);

  // Does not block. A message longer than `limit` is an error.
  std::optional<std::string> Next(size_t limit = kMaxBytes);

  // Whether Next() has a message of which a poll would not tell.
  bool HasNext() const;

  // The Uptime() at which the last bytes were read.
  absl::Duration last_heard() const { return last_heard_; }

 private:
  void Read();
  void Write(std::string_view bytes, int flags);
  std::optional<size_t> NextSize() const;

  Fd socket_;
  absl::Duration patience_;
  absl::Status status_;
  std::string input_;
  size_t taken_ = 0;  // Of the input.
  absl::Duration last_heard_ = Uptime();
};

}  // namespace lockstep::internal::inline ipc

#endif  // LOCKSTEP_INTERNAL_IPC_STREAM_H_
