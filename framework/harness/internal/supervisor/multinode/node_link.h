// The TCP connection between node 0 of a cluster and one other node.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_LINK_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_LINK_H_

#include <cstdint>
#include <deque>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lockstep/harness/internal/supervisor/multinode/node_protocol.h"
#include "lockstep/internal/base/clock.h"
#include "lockstep/internal/ipc/stream.h"

namespace lockstep::internal::inline multinode {

// Carries packets in both directions, on one thread. Most packets need no
// reply. For those that do, Ask() puts a ticket on the request, and
// AwaitReply() reads until that ticket comes back, deferring all other packets
// to Next(). While ranks run, both ends call KeepAlive(), which sends
// heartbeats and gives up a peer that has been silent for too long. Every
// packet carries the time at which it was sent, from which the link estimates
// the offset between the two machines' clocks. The first error ends the link.
class NodeLink {
 public:
  // A peer that is silent for `silence` while ranks run counts as lost.
  NodeLink(Fd socket, absl::Duration silence);

  void SetSilence(absl::Duration silence);

  const Fd& socket() const { return stream_.socket(); }
  // Returns an error once the peer is lost.
  const absl::Status& status() const { return stream_.status(); }

  // A reply must carry the `ticket` of its request.
  void Send(packet::Body body, int64_t ticket = 0);

  // Returns the next packet without blocking. One of more than `max_bytes` ends
  // the link.
  std::optional<Packet> Next(size_t max_bytes = Stream::kMaxBytes);
  // Blocks until there is a packet, the peer is lost, or Uptime() reaches
  // `deadline`.
  std::optional<Packet> Await(absl::Duration deadline);

  // Returns whether Next() has buffered packets, which poll() would not show.
  bool HasNext() const { return !deferred_.empty() || stream_.HasNext(); }

  // Sends a request, and returns the ticket of its reply.
  int64_t Ask(packet::Body request);
  // Returns nothing at `deadline`, or if the peer is lost.
  std::optional<Packet> AwaitReply(
      int64_t ticket, absl::Duration deadline = absl::InfiniteDuration());
  const std::deque<Packet>& deferred() const { return deferred_; }

  // Counts the peer's silence from now on, or only after it has had `busy` to
  // work. The kernel notices a broken connection in the meantime too.
  void ResetSilenceTimer(absl::Duration busy = absl::ZeroDuration()) {
    silent_since_ = Uptime() + busy;
  }

  // Sends a heartbeat if one is due, and gives up a silent peer. Call it after
  // reading. Returns the Uptime() at which to call it again.
  absl::Duration KeepAlive();

  // Converts an Uptime() of the peer's machine to one of this machine.
  absl::Duration ToOwnTime(absl::Duration time) const {
    return time + clock_offset_;
  }

 private:
  std::optional<Packet> Receive(size_t max_bytes);
  void Poll(absl::Duration deadline) const;

  Stream stream_;
  absl::Duration silence_;
  std::deque<Packet> deferred_;
  int64_t last_ticket_ = 0;
  absl::Duration last_sent_ = Uptime();
  absl::Duration silent_since_ = Uptime();
  absl::Duration clock_offset_ = absl::InfiniteDuration();
  absl::Duration clock_offset_time_ = Uptime();
};

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_LINK_H_
