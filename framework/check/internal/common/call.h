// What a rank says about one of its calls, and whether two of those agree.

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

// Every backend has a timeout. One as short as this is meant to fire, so a wait
// that it will end is no deadlock.
inline constexpr absl::Duration kLongestOwnTimeout = absl::Seconds(5);

// The peer of a recvAnysource().
inline constexpr int kAnyRank = -1;

// What must fit the calls of other ranks.
struct Signature {
  std::string op;       // "allreduce"
  std::string tensors;  // "float32[4, 8]". Empty if the next two say it all.
  // What goes to each member, and what is expected from each, where that may
  // differ by member. One text stands for all.
  std::vector<std::string> gives;
  std::vector<std::string> takes;
  // The splits of an all_to_all_single as the caller gave them, such as
  // "[1, 2] of float32[3, 8]".
  std::string input_splits;
  std::string output_splits;
  // For a send or a receive: its tensor with one dimension, as "float32[32]".
  std::string flat;
  std::string options;  // "SUM", "from rank 0"
  // How the tensors lie in memory, where a backend sends that as it is. Empty
  // for the usual way.
  std::string order;
  std::string label;
};

// Ranks are those of the world.
struct Call {
  Signature signature;
  Side side = Side::kCollective;
  int peer = kAnyRank;
  int tag = 0;
  // Whether it is known never to complete before all its peers have joined in.
  bool needs_peers = false;
  // Whether it gives up by itself.
  bool timed = false;
  // The number that BeforeCall() knows it by. Unlike `serial`, it also counts
  // calls that were never posted.
  int64_t ordinal = 0;

  // The Recorder sets the rest.
  uint64_t group = 0;
  int rank = 0;
  int member = 0;        // Its place in the group.
  int64_t serial = 0;    // Among all calls of the rank.
  int64_t number = 0;    // Among the rank's collectives in the group, from 1.
  int site = 0;          // Stands for the stack.
  uint32_t allowed = 0;  // A KindSet.
};

// "allreduce" and "float32[4] SUM", for a table's two columns.
std::string ArgumentsText(const Call& call);
// Both in one.
std::string CallText(const Call& call);

struct Disagreement {
  Kind kind = Kind::kCollectiveMismatch;
  std::string what;  // "the dtype"
};

// Of two collectives with one number, or of a send and its receive. Nothing if
// they fit, or if either was allowed not to.
std::optional<Disagreement> Compare(const Call& a, const Call& b);

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_CALL_H_
