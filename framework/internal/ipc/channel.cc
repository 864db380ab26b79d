#include "lockstep/internal/ipc/channel.h"
#include "lockstep/internal/base/clock.h"

#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::internal::inline ipc {
namespace {

// Distinguishes a message from a stray write() to our file descriptor.
constexpr uint64_t kMagic = 0x4c4b5350;

struct Header {
  uint64_t magic;
  int64_t nanoseconds;
};

struct alignas(cmsghdr) FdBuffer {
  char bytes[CMSG_SPACE(sizeof(int) * Channel::kMaxFds)];
};

std::vector<Fd> TakeFds(msghdr& envelope) {
  std::vector<Fd> fds;
  const cmsghdr* control = CMSG_FIRSTHDR(&envelope);
  if (control == nullptr || control->cmsg_type != SCM_RIGHTS) return fds;
  for (size_t offset = 0; CMSG_LEN(offset) < control->cmsg_len;
       offset += sizeof(int)) {
    int fd;
    std::memcpy(&fd, CMSG_DATA(control) + offset, sizeof(fd));
    fds.emplace_back(fd);
  }
  return fds;
}

// Returns the size of the next datagram: 0 at the end, -1 if there is none yet.
ssize_t PeekSize(int fd) {
  while (true) {
    const ssize_t size =
        recv(fd, nullptr, 0, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT);
    if (size >= 0 || errno == EAGAIN) return size;
    // A peer that closes with unread messages causes one ECONNRESET, ahead of
    // whatever it had sent.
    if (errno != EINTR && errno != ECONNRESET) return 0;
  }
}

}  // namespace

absl::StatusOr<std::pair<Channel, Channel>> Channel::MakePair() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a socket pair");
  }
  return std::pair(Channel(Fd(ends[0])), Channel(Fd(ends[1])));
}

bool Channel::SendBytes(absl::Span<const std::string_view> pieces,
                        absl::Span<const int> fds) const {
  size_t bytes = 0;
  for (const std::string_view piece : pieces) bytes += piece.size();
  if (pieces.size() > kMaxPieces || fds.size() > kMaxFds || bytes > kMaxBytes) {
    errno = EMSGSIZE;
    return false;
  }

  Header header{.magic = kMagic,
                .nanoseconds = absl::ToInt64Nanoseconds(Uptime())};
  iovec parts[1 + kMaxPieces] = {{&header, sizeof(header)}};
  for (size_t i = 0; i < pieces.size(); ++i) {
    parts[1 + i] = {const_cast<char*>(pieces[i].data()), pieces[i].size()};
  }
  msghdr envelope{.msg_iov = parts, .msg_iovlen = 1 + pieces.size()};

  FdBuffer buffer = {};
  if (!fds.empty()) {
    const size_t size = fds.size() * sizeof(int);
    envelope.msg_control = &buffer;
    envelope.msg_controllen = CMSG_SPACE(size);
    cmsghdr* control = CMSG_FIRSTHDR(&envelope);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(size);
    std::memcpy(CMSG_DATA(control), fds.data(), size);
  }
  const auto send = [&] {
    return TEMP_FAILURE_RETRY(sendmsg(fd(), &envelope, MSG_NOSIGNAL)) >= 0;
  };
  if (send()) return true;
  if (errno != ETOOMANYREFS) return false;
  // File descriptors that are in flight between any of this user's processes
  // count against the sender's limit.
  RaiseOpenFileLimit();
  return send();
}

void Channel::LimitSendTime(absl::Duration limit) {
  // The kernel takes a limit of zero to mean no limit.
  const timeval value = absl::ToTimeval(std::max(limit, absl::Microseconds(1)));
  setsockopt(fd(), SOL_SOCKET, SO_SNDTIMEO, &value, sizeof(value));
}

absl::Status Channel::StrayBytesError() {
  return absl::DataLossError("bytes that are no message came");
}

absl::StatusOr<bool> Channel::ReceiveBytes(absl::Duration deadline,
                                           Received<std::string>& raw) const {
  ssize_t size;
  while ((size = PeekSize(fd())) < 0) {
    pollfd readable{.fd = fd(), .events = POLLIN};
    if (Uptime() >= deadline || !PollUntil({&readable, 1}, deadline)) {
      return false;
    }
  }
  if (size == 0) return absl::OutOfRangeError("the peer closed the channel");

  Header header = {};
  raw.message.resize(size - std::min<size_t>(size, sizeof(header)));
  iovec parts[] = {{&header, sizeof(header)},
                   {raw.message.data(), raw.message.size()}};
  FdBuffer buffer;
  msghdr envelope{.msg_iov = parts,
                  .msg_iovlen = 2,
                  .msg_control = &buffer,
                  .msg_controllen = sizeof(buffer)};
  while (recvmsg(fd(), &envelope, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) < 0) {
    if (errno != EINTR && errno != ECONNRESET) {
      return absl::ErrnoToStatus(errno, "cannot read the channel");
    }
  }
  raw.fds = TakeFds(envelope);
  raw.time = absl::Nanoseconds(header.nanoseconds);
  if (std::cmp_less(size, sizeof(header)) || header.magic != kMagic) {
    return StrayBytesError();
  }
  return true;
}

}  // namespace lockstep::internal::inline ipc
