#include "lockstep/internal/ipc/channel.h"

#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace lockstep::internal::inline ipc {
namespace {

// Tells a message from what a stray write() to our descriptor leaves.
constexpr uint32_t kMagic = 0x4c4b5350;

struct Header {
  uint32_t magic;
  int32_t type;
  int64_t number;
  int64_t nanoseconds;
  uint64_t text_count;
  uint32_t text_sizes[Channel::kMaxTexts];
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

std::optional<Message> Decode(std::string_view bytes) {
  Header header;
  if (bytes.size() < sizeof(header)) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof(header));
  bytes.remove_prefix(sizeof(header));
  if (header.magic != kMagic || header.text_count > Channel::kMaxTexts) {
    return std::nullopt;
  }
  Message message{.type = header.type,
                  .number = header.number,
                  .time = absl::Nanoseconds(header.nanoseconds)};
  for (size_t i = 0; i < header.text_count; ++i) {
    if (header.text_sizes[i] > bytes.size()) return std::nullopt;
    message.texts.emplace_back(bytes.substr(0, header.text_sizes[i]));
    bytes.remove_prefix(header.text_sizes[i]);
  }
  return message;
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

bool Channel::Send(int type, int64_t number,
                   absl::Span<const std::string_view> texts,
                   absl::Span<const int> fds) const {
  size_t bytes = 0;
  for (const std::string_view text : texts) bytes += text.size();
  if (texts.size() > kMaxTexts || fds.size() > kMaxFds || bytes > kMaxBytes) {
    errno = EMSGSIZE;
    return false;
  }

  Header header{.magic = kMagic,
                .type = type,
                .number = number,
                .nanoseconds = absl::ToInt64Nanoseconds(Uptime()),
                .text_count = texts.size()};
  iovec parts[1 + kMaxTexts] = {{&header, sizeof(header)}};
  for (size_t i = 0; i < texts.size(); ++i) {
    header.text_sizes[i] = texts[i].size();
    parts[1 + i] = {const_cast<char*>(texts[i].data()), texts[i].size()};
  }
  msghdr envelope{.msg_iov = parts, .msg_iovlen = 1 + texts.size()};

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
  // All descriptors that this user's processes have on the way count against
  // the sender's limit.
  RaiseOpenFileLimit();
  return send();
}

void Channel::LimitSendTime(absl::Duration limit) {
  // To the kernel, a limit of zero is none.
  const timeval value = absl::ToTimeval(std::max(limit, absl::Microseconds(1)));
  setsockopt(fd(), SOL_SOCKET, SO_SNDTIMEO, &value, sizeof(value));
}

absl::StatusOr<std::optional<Message>> Channel::Receive(
    absl::Duration deadline) const {
  ssize_t size;
  while ((size = PeekSize(fd())) < 0) {
    pollfd readable{.fd = fd(), .events = POLLIN};
    if (Uptime() >= deadline || !PollUntil({&readable, 1}, deadline)) {
      return std::nullopt;
    }
  }
  if (size == 0) return absl::OutOfRangeError("the peer closed the channel");

  std::string bytes(size, '\0');
  iovec part = {bytes.data(), bytes.size()};
  FdBuffer buffer;
  msghdr envelope{.msg_iov = &part,
                  .msg_iovlen = 1,
                  .msg_control = &buffer,
                  .msg_controllen = sizeof(buffer)};
  while (recvmsg(fd(), &envelope, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) < 0) {
    if (errno != EINTR && errno != ECONNRESET) {
      return absl::ErrnoToStatus(errno, "cannot read the channel");
    }
  }
  std::vector<Fd> fds = TakeFds(envelope);
  std::optional<Message> message = Decode(bytes);
  if (!message) return absl::DataLossError("bytes that are no message came");
  message->fds = std::move(fds);
  return message;
}

}  // namespace lockstep::internal::inline ipc
