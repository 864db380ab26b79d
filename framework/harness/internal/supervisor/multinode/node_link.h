// What the first node of a cluster and another one say to each other.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_LINK_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_LINK_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lockstep/internal/ipc/stream.h"

namespace lockstep::internal::inline multinode {

struct Packet {
  // The comments name the fields in use, and the texts.
  enum Type : uint8_t {
    kHeartbeat,

    // From the first node. Most stand for a call of a RankProcesses's.
    kWelcome,  // number: the silence in ms
    kRefusal,  // why
    kBegin,    // rank: the world size; number: 1 with the checker
    kStart,  // number: the master port; kind: 1 to spawn; assignment, variables
    kSend,   // rank, kind, number; text, and a parcel if any
    kAnswer,  // ticket, kind, number; text
    kSignal,  // number; the bytes of the ranks
    kRest,
    kRenew,
    kDismissal,  // number: the exit status. Comes back once the node has
                 // cleaned up.

    // From the first node, and back with the same ticket.
    kThreads,  // rank; back: the bytes of the threads
    kEnd,  // number: 1 to find leaks; back: the bytes of the journal's pages
    kPing,

    // From another node. Each but the first stands for one of
    // RankProcesses::Events.
    kHello,    // the bytes of a NodeFacts
    kMessage,  // rank, kind, number, time, ticket; the bytes of its texts, and
               // a parcel if any
    kOutput,   // rank; bytes
    kHangUp,   // rank
    kRankEnd,  // rank, time; kind: the signal; number: the status; an error if
               // any
    kLeak,     // rank, or -1; command
    kError,    // number: 1 for a loss; message
  };

  std::string_view text(size_t index) const {
    return index < texts.size() ? texts[index] : std::string_view();
  }

  Type type = kHeartbeat;
  int rank = 0;
  int kind = 0;
  int64_t number = 0;
  int64_t ticket = 0;
  int64_t time = 0;  // An Uptime() in nanoseconds, of the sender's machine.
  std::vector<std::string> texts;
  int64_t sent = 0;  // Likewise. Send() sets it.
};

class NodeLink {
 public:
  // A peer that is silent for so long while ranks run is lost.
  NodeLink(Fd socket, absl::Duration silence);

  void SetSilence(absl::Duration silence);

  const Fd& socket() const { return stream_.socket(); }
  // Not OK once the peer is lost.
  const absl::Status& status() const { return stream_.status(); }

  void Send(Packet packet);

  // Does not block. `limit` is in bytes.
  std::optional<Packet> Next(size_t limit = Stream::kMaxBytes);
  // Blocks until there is one, the peer is lost, or Uptime() reaches
  // `deadline`.
  std::optional<Packet> Await(absl::Duration deadline);

  // Whether Next() has packets of which a poll would not tell.
  bool HasNext() const { return !put_off_.empty() || stream_.HasNext(); }

  // Sends a request, and returns the ticket of its reply.
  int64_t Ask(Packet request);
  // Keeps all other packets for Next(). Gives up at `deadline`, and when the
  // peer is lost.
  std::optional<Packet> AwaitReply(
      int64_t ticket, absl::Duration deadline = absl::InfiniteDuration());
  const std::deque<Packet>& put_off() const { return put_off_; }

  // Silence counts from now, or only after `busy`. The kernel notices a broken
  // link all the same.
  void ExpectNews(absl::Duration busy = absl::ZeroDuration()) {
    expected_since_ = Uptime() + busy;
  }

  // While ranks run: sends a heartbeat if one is due, and gives up a silent
  // peer. Call it after reading. Returns the Uptime() at which to call it
  // again.
  absl::Duration Tend();

  // The Uptime() of this machine at a `time` of the peer's.
  absl::Duration OwnTime(int64_t time) const {
    return absl::Nanoseconds(time) + clock_offset_;
  }

 private:
  std::optional<Packet> Receive(size_t limit);
  void Poll(absl::Duration deadline) const;

  Stream stream_;
  absl::Duration silence_;
  std::deque<Packet> put_off_;
  int64_t tickets_ = 0;
  absl::Duration last_sent_ = Uptime();
  absl::Duration expected_since_ = Uptime();
  absl::Duration clock_offset_ = absl::InfiniteDuration();
  absl::Duration clock_read_ = Uptime();
};

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_LINK_H_
