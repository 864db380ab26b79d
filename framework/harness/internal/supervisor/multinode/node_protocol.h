// The messages between node 0 of a cluster and the agent on another node. Every
// time in them is an Uptime() of the sender's machine.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_PROTOCOL_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_PROTOCOL_H_

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/internal/common/journal.h"
#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/harness/internal/supervisor/multinode/node_facts.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::internal::inline multinode {
namespace packet {

// Either side sends these.
struct Heartbeat {};
struct Ping {};  // The agent sends it back.

// The rendezvous. An agent starts with Hello, and gets one of the other two.
struct Hello {
  NodeFacts facts;
};
struct Welcome {
  absl::Duration silence;  // After how long a silent peer counts as lost.
};
struct Refusal {
  std::string reason;
};

// Node 0 sends these. Each stands for a call of the agent's RankProcesses, as
// does RankStartRequest.
struct MakeRanks {
  int world_size = 0;
  bool check = false;
};
struct ToRank {
  int rank = 0;
  to_rank::Message message;
  std::optional<std::string> payload;
};
struct ReplyToRank {
  int64_t request_id = 0;
  to_rank::Message message;
};
struct Signal {
  std::vector<int> ranks;
  int signal = 0;
};
struct Suspend {};
struct PrepareForCase {};
struct ThreadsRequest {
  int rank = 0;
};
struct EndRequest {
  bool find_leaks = false;
};

// Makes the agent exit. It sends this back once it has cleaned up.
struct Exit {
  int status = 0;
};

// An agent sends these, and RankEvent.
struct FromRank {
  int rank = 0;
  absl::Duration time;
  to_supervisor::Message message;
  std::optional<std::string> payload;
  std::optional<int64_t> request_id;  // Set if the rank awaits a ReplyToRank.
};
struct ThreadsReply {
  std::vector<ThreadInfo> threads;
};
struct EndReply {
  std::vector<Journal::Page> journal;  // Indexed by rank.
};

using Body = std::variant<Heartbeat, Ping, Hello, Welcome, Refusal, MakeRanks,
                          RankStartRequest, ToRank, ReplyToRank, Signal,
                          Suspend, PrepareForCase, ThreadsRequest, EndRequest,
                          Exit, FromRank, RankEvent, ThreadsReply, EndReply>;

}  // namespace packet

struct Packet {
  // Returns null if the body is of another type.
  template <typename Type>
  const Type* As() const {
    return std::get_if<Type>(&body);
  }

  packet::Body body;
  // Pairs a request of node 0 with its reply. It is 0 in all other packets.
  int64_t ticket = 0;
  absl::Duration sent;
};

}  // namespace lockstep::internal::inline multinode

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_MULTINODE_NODE_PROTOCOL_H_
