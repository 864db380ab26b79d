#include "lockstep/harness/internal/supervisor/multinode/node_link.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/bytes.h"

namespace lockstep::internal::inline multinode {
namespace {

constexpr int kHeartbeatsPerSilence = 5;
// By how much the clocks of two machines may drift apart.
constexpr double kDrift = 1e-4;

bool IsReply(const Packet& packet, int64_t ticket) {
  return packet.type >= Packet::kThreads && packet.type <= Packet::kPing &&
         packet.ticket == ticket;
}

}  // namespace

NodeLink::NodeLink(Fd socket, absl::Duration silence)
    : stream_(std::move(socket), silence), silence_(silence) {}

void NodeLink::SetSilence(absl::Duration silence) {
  silence_ = silence;
  stream_.SetTimeout(silence);
}

void NodeLink::Send(Packet packet) {
  last_sent_ = Uptime();
  packet.sent = absl::ToInt64Nanoseconds(last_sent_);
  stream_.Send(ToBytes(packet));
}

std::optional<Packet> NodeLink::Receive(size_t limit) {
  const std::optional<std::string> bytes = stream_.Next(limit);
  if (!bytes) return std::nullopt;
  std::optional<Packet> packet = FromBytes<Packet>(*bytes);
  if (!packet) {
    stream_.Fail(absl::DataLossError("it sent a damaged message"));
    return std::nullopt;
  }
  // The fastest packet says the most about the two clocks.
  const absl::Duration now = Uptime();
  clock_offset_ =
      std::min(clock_offset_ + kDrift * (now - std::exchange(clock_read_, now)),
               now - absl::Nanoseconds(packet->sent));
  return packet;
}

std::optional<Packet> NodeLink::Next(size_t limit) {
  if (put_off_.empty()) return Receive(limit);
  Packet packet = std::move(put_off_.front());
  put_off_.pop_front();
  return packet;
}

void NodeLink::Poll(absl::Duration deadline) const {
  pollfd fd = {.fd = socket().get(), .events = POLLIN};
  if (status().ok()) PollUntil({&fd, 1}, deadline);
}

std::optional<Packet> NodeLink::Await(absl::Duration deadline) {
  while (true) {
    if (std::optional<Packet> packet = Next()) return packet;
    if (!status().ok() || Uptime() >= deadline) return std::nullopt;
    Poll(deadline);
  }
}

int64_t NodeLink::Ask(Packet request) {
  request.ticket = ++tickets_;
  Send(std::move(request));
  return tickets_;
}

std::optional<Packet> NodeLink::AwaitReply(int64_t ticket,
                                           absl::Duration deadline) {
  while (Uptime() < deadline) {
    if (std::optional<Packet> packet = Receive(Stream::kMaxBytes)) {
      if (IsReply(*packet, ticket)) return packet;
      put_off_.push_back(*std::move(packet));
      continue;
    }
    const absl::Duration next = Tend();
    if (!status().ok()) break;
    Poll(std::min(next, deadline));
  }
  return std::nullopt;
}

absl::Duration NodeLink::Tend() {
  const absl::Duration interval = silence_ / kHeartbeatsPerSilence;
  const absl::Duration lost =
      std::max(expected_since_, stream_.last_heard()) + silence_;
  if (Uptime() >= lost) {
    stream_.Fail(absl::DeadlineExceededError(
        absl::StrCat("it was silent for ", absl::FormatDuration(silence_))));
  }
  if (Uptime() >= last_sent_ + interval) Send({.type = Packet::kHeartbeat});
  return std::min(lost, last_sent_ + interval);
}

}  // namespace lockstep::internal::inline multinode
