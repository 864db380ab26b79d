// The description of one call on a backend, and the comparison of two calls.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_CALL_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_CALL_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/failure_kind.h"

namespace lockstep::internal::inline check {

enum class Side : uint8_t { kCollective, kSend, kReceive };

// Every backend has a timeout. If it is at most this long, we assume that the
// test means it to fire, so a wait that it will end is not a deadlock.
inline constexpr absl::Duration kLongestOwnTimeout = absl::Seconds(5);

// The peer of a recvAnysource().
inline constexpr int kAnyRank = -1;

// The stream of a group's collectives. Other streams are named by a peer.
inline constexpr int kGroupStream = -1;

// The properties of a call that must agree with the matching calls of other
// ranks. They are stored as the text that reports show.
struct Signature {
  std::string op;  // "allreduce"
  // The dtypes and shapes, such as "float32[4, 8]". It is empty if `gives` and
  // `takes` describe the tensors completely.
  std::string tensors;
  // What this rank sends to each member and expects from each, for calls where
  // that may differ by member. A list of one text applies to all members.
  std::vector<std::string> gives;
  std::vector<std::string> takes;
  // The splits of an all_to_all_single as the caller gave them, such as
  // "[1, 2] of float32[3, 8]".
  std::string input_splits;
  std::string output_splits;
  // For a send or a receive, its tensor flattened to one dimension, such as
  // "float32[32]".
  std::string flat;
  std::string options;  // "SUM", "from rank 0"
  // The order of the elements in memory, if the backend sends raw memory. It is
  // empty for contiguous tensors.
  std::string order;
  std::string label;
  // The tag of a send or a receive on NCCL, which pairs calls without it.
  std::optional<int> ignored_tag;
  // Whether it is captured in a CUDA graph.
  bool captured = false;
  // For a call that a CUDA graph replays, which of the captured calls it is.
  // They are numbered from 1, separately for each group, side and peer.
  int64_t replay_of = 0;
};

// Why a call may have another place among its rank's calls than its author
// meant.
enum class Reordering : uint8_t {
  kNone,
  kByThreads,  // Another thread was ready to make a call that it can swap with.
  kOfCallback,  // It has gone ahead of a callback that was blocked.
};

// One collective, send or receive of one rank. All ranks in it are world ranks.
struct Call {
  Signature signature;
  Side side = Side::kCollective;
  int peer = kAnyRank;
  // Only sends and receives with the same tag are paired. On NCCL it stands for
  // their communicator, and keeps replays apart from other calls.
  int tag = 0;
  // Whether it was made between startCoalescing() and endCoalescing().
  bool batched = false;
  // Calls of a group with the same stream complete in their order on NCCL.
  // Other backends have one for collectives, and one for all else.
  int stream = kGroupStream;
  // Whether the call is known to complete only after all its peers have made
  // theirs.
  bool needs_peers = false;
  // Whether the call has a timeout that is expected to end it.
  bool timed = false;
  // The number by which Injector::BeforeCall() identifies the call. Unlike
  // `serial`, it also counts calls that were never posted.
  int64_t ordinal = 0;
  Reordering reordering = Reordering::kNone;
  bool on_nccl_on_cpu = false;

  // The Recorder sets the rest.
  uint64_t group = 0;
  int rank = 0;
  int member = 0;      // The rank's index in the group.
  int64_t serial = 0;  // Numbers all posted calls of the rank.
  // Numbers the rank's collectives in the group, from 1 up. Replays are posted
  // only as the device runs them, so they are numbered apart, from -1 down.
  int64_t number = 0;
  int site = 0;          // Identifies the call's stack.
  uint32_t allowed = 0;  // A KindSet.
};

// Returns the call's arguments as reports show them: "float32[4] SUM".
std::string ArgumentsText(const Call& call);
// Returns the operation and its arguments: "allreduce float32[4] SUM".
std::string CallText(const Call& call);

// Cuts the texts that only a report needs, so that the call fits in a message.
Call Shortened(Call call);

struct Disagreement {
  Kind kind = Kind::kCollectiveMismatch;
  std::string what;  // "the dtype"
};

// Compares two collectives with the same number, or a send and its receive.
// Returns nullopt if they agree, or if either was made under an Allow for the
// disagreement.
std::optional<Disagreement> Compare(const Call& a, const Call& b);

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_CALL_H_
