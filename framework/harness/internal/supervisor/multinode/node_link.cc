#include "lockstep/harness/internal/supervisor/multinode/node_link.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline multinode {
namespace {

constexpr int kHeartbeatsPerSilence = 5;
// The rate at which the clocks of two machines may drift apart.
constexpr double kDrift = 1e-4;

}  // namespace

NodeLink::NodeLink(Fd socket, absl::Duration silence)
    : stream_(std::move(socket), silence), silence_(silence) {}

void NodeLink::SetSilence(absl::Duration silence) {
  silence_ = silence;
  stream_.SetTimeout(silence);
}

void NodeLink::Send(packet::Body body, int64_t ticket) {
  last_sent_ = Uptime();
  stream_.Send(ToBytes(Packet{std::move(body), ticket, last_sent_}));
}

std::optional<Packet> NodeLink::Receive(size_t max_bytes) {
  const std::optional<std::string> bytes = stream_.Next(max_bytes);
  if (!bytes) return std::nullopt;
  std::optional<Packet> packet = FromBytes<Packet>(*bytes);
  if (!packet) {
    stream_.Fail(absl::DataLossError("it sent a damaged message"));
    return std::nullopt;
  }
  // The packet with the least delay gives the best estimate of the offset.
  const absl::Duration now = Uptime();
  clock_offset_ = std::min(
      clock_offset_ + kDrift * (now - std::exchange(clock_offset_time_, now)),
      now - packet->sent);
  return packet;
}

std::optional<Packet> NodeLink::Next(size_t max_bytes) {
  if (deferred_.empty()) return Receive(max_bytes);
  Packet packet = std::move(deferred_.front());
  deferred_.pop_front();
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

int64_t NodeLink::Ask(packet::Body request) {
  Send(std::move(request), ++last_ticket_);
  return last_ticket_;
}

std::optional<Packet> NodeLink::AwaitReply(int64_t ticket,
                                           absl::Duration deadline) {
  while (Uptime() < deadline) {
    if (std::optional<Packet> packet = Receive(Stream::kMaxBytes)) {
      if (packet->ticket == ticket) return packet;
      deferred_.push_back(*std::move(packet));
      continue;
    }
    const absl::Duration next = KeepAlive();
    if (!status().ok()) break;
    Poll(std::min(next, deadline));
  }
  return std::nullopt;
}

absl::Duration NodeLink::KeepAlive() {
  const absl::Duration interval = silence_ / kHeartbeatsPerSilence;
  const absl::Duration lost =
      std::max(silent_since_, stream_.last_heard()) + silence_;
  if (Uptime() >= lost) {
    stream_.Fail(absl::DeadlineExceededError(
        absl::StrCat("it was silent for ", absl::FormatDuration(silence_))));
  }
  if (Uptime() >= last_sent_ + interval) Send(packet::Heartbeat());
  return std::min(lost, last_sent_ + interval);
}

}  // namespace lockstep::internal::inline multinode
