#include "lockstep/internal/ipc/stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline ipc {
namespace {

// Each message is preceded by its size.
using Size = uint32_t;

absl::Status TooLong() {
  return absl::ResourceExhaustedError(
      "a message between nodes may have at most 1 GiB");
}

}  // namespace

Stream::Stream(Fd socket, absl::Duration timeout) : socket_(std::move(socket)) {
  SetTimeout(timeout);
}

void Stream::SetTimeout(absl::Duration timeout) {
  timeout_ = timeout;
  const auto set = [&](int level, int option, int64_t value) {
    const int number = static_cast<int>(std::max<int64_t>(value, 1));
    setsockopt(socket_.get(), level, option, &number, sizeof(number));
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, absl::ToInt64Seconds(timeout / 3));
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, absl::ToInt64Milliseconds(timeout));
}

void Stream::Fail(const absl::Status& status) {
  status_.Update(status);
  socket_.Reset();
}

void Stream::Read() {
  if (!status_.ok()) return;
  input_.erase(0, std::exchange(taken_, 0));
  char buffer[64 * 1024];
  const ssize_t size =
      recv(socket_.get(), buffer, sizeof(buffer), MSG_DONTWAIT);
  if (size > 0) {
    input_.append(buffer, size);
    last_heard_ = Uptime();
  } else if (size == 0) {
    Fail(absl::UnavailableError("its program has ended"));
  } else if (errno != EAGAIN && errno != EINTR) {
    Fail(absl::ErrnoToStatus(errno, "the connection broke"));
  }
}

void Stream::Write(std::string_view bytes, int flags) {
  absl::Duration deadline = Uptime() + timeout_;
  while (!bytes.empty() && status_.ok()) {
    const ssize_t size = send(socket_.get(), bytes.data(), bytes.size(),
                              flags | MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size >= 0) {
      bytes.remove_prefix(size);
      deadline = Uptime() + timeout_;
    } else if (errno != EAGAIN && errno != EINTR) {
      const absl::Status error =
          absl::ErrnoToStatus(errno, "the connection broke");
      Read();  // Keep what the peer sent before the connection broke.
      Fail(error);
    } else if (pollfd ready = {.fd = socket_.get(), .events = POLLIN | POLLOUT};
               PollUntil({&ready, 1}, deadline) && Uptime() < deadline) {
      Read();
    } else {
      Fail(absl::DeadlineExceededError(absl::StrCat(
          "it took no message for ", absl::FormatDuration(timeout_))));
    }
  }
}

void Stream::Send(std::string_view message) {
  if (message.size() > kMaxBytes) return Fail(TooLong());
  const auto size = static_cast<Size>(message.size());
  Write({reinterpret_cast<const char*>(&size), sizeof(size)},
        message.empty() ? 0 : MSG_MORE);
  Write(message, 0);
}

std::optional<size_t> Stream::NextSize() const {
  Size size = 0;
  if (input_.copy(reinterpret_cast<char*>(&size), sizeof(size), taken_) <
      sizeof(size))
    return std::nullopt;
  return size;
}

bool Stream::HasNext() const {
  const std::optional<size_t> size = NextSize();
  return size && input_.size() - taken_ - sizeof(Size) >= *size;
}

std::optional<std::string> Stream::Next(size_t limit) {
  if (!HasNext()) Read();
  const size_t size = NextSize().value_or(0);
  if (size > limit) {
    Fail(TooLong());
    taken_ = input_.size();
  }
  if (!HasNext()) return std::nullopt;
  taken_ += sizeof(Size) + size;
  return input_.substr(taken_ - size, size);
}

}  // namespace lockstep::internal::inline ipc
