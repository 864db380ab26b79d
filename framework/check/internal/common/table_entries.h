// The entries of the shared call table, as plain data.

#ifndef LOCKSTEP_CHECK_INTERNAL_COMMON_TABLE_ENTRIES_H_
#define LOCKSTEP_CHECK_INTERNAL_COMMON_TABLE_ENTRIES_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/check/internal/common/call.h"
#include "lockstep/internal/base/bytes.h"

namespace lockstep::internal::inline check {

// The first byte of an entry. Each comment names the struct that follows it.
enum class TableEntryType : char {
  kGroup,          // GroupEntry
  kMember,         // Note: a rank checks its calls in the group
  kHadFailedCall,  // Note: a call has failed or was given up
  kAborted,        // Note: a rank has aborted or reconfigured its backend
  kClosed,         // Note: a rank has shut down or destroyed its backend
  kBroken,         // Note: the checker has refused a call
  kOpenCall,       // Call, until all its peers have made theirs
  kAgreedCall,     // Call: one of a group's last matched collectives
  kLastCall,       // Call: one of a rank's last calls
  kGivenUpCall,    // Call: one that no peer has to answer any more
  kWait,           // Wait
  kSite,           // Site
  kThread,         // ThreadNote
  kRestarted,      // Note: a member was killed, and its successor is none
  kGroupName,      // GroupEntry: the program has renamed the group
};

struct GroupEntry {
  uint64_t id = 0;
  std::string name;
  std::vector<int> ranks;
};

struct Note {
  uint64_t group = 0;
  int rank = 0;
};

struct AddressRange {
  uint64_t begin = 0;
  uint64_t end = 0;
};

// A thread or a future that is waiting for a call to complete.
struct Wait {
  int rank = 0;
  int64_t serial = 0;  // The serial of the awaited call.
  // The waiting thread, or 0 if a future is waiting to run its callbacks.
  int thread = 0;
  bool timed = false;
  // These two are copied from the call, because its own entry is removed once
  // all its peers have made their calls.
  uint64_t group = 0;
  int peer = kAnyRank;
  AddressRange future;  // Where the future is in the rank's memory.
};

// A stack from which a rank has made calls.
struct Site {
  int rank = 0;
  int id = 0;
  std::string raw_stack;
};

// What a thread is for. If it has several roles, the last in this list applies.
enum class ThreadRole : uint8_t {
  kProgram,
  kCompute,   // It works only while another thread waits for it, as in OpenMP.
  kTaskPool,  // It runs tasks of the program, and is parked without one.
  kBackend,   // It moves data or watches, and runs none of the program.
  kGlooWorker,  // It runs collectives, and the callbacks of their futures.
  kCallback,    // It is running the callbacks of a checked call's future.
};

struct ThreadNote {
  int rank = 0;
  int thread = 0;
  ThreadRole role = ThreadRole::kProgram;
};

// Hashes its arguments into a table key, which is the same in every process.
uint64_t KeyOf(TableEntryType type, uint64_t a, uint64_t b = 0, uint64_t c = 0);

template <typename T>
std::string ToTableEntry(TableEntryType type, const T& value) {
  constexpr size_t kTypicalBytes = 200;
  std::string bytes;
  bytes.reserve(kTypicalBytes);
  bytes += static_cast<char>(type);
  AppendBytes(value, bytes);
  return bytes;
}

template <typename T>
std::optional<T> FromTableEntry(std::string_view bytes) {
  return bytes.empty() ? std::nullopt : FromBytes<T>(bytes.substr(1));
}

struct GroupState {
  // After the loss of a member, any call may fail or stay unanswered.
  void Lose(int rank) {
    lost.insert(rank);
    had_failed_call = aborted = true;
  }

  std::string name;
  std::vector<int> ranks;
  std::set<int> joined;
  bool had_failed_call = false;
  bool aborted = false;  // If so, its calls may stay unanswered.
  std::set<int> lost;    // The members that the test has killed or frozen.
  bool closed = false;
  bool broken = false;
  std::vector<Call> agreed;  // The last matched collectives, the oldest first.
};

// A parsed copy of the whole table at one moment.
struct CallTableSnapshot {
  // Skips damaged entries. In the result, every rank is below `world_size` and
  // every call's group is in `groups`.
  static CallTableSnapshot Parse(const std::vector<std::string>& all,
                                 int world_size);

  std::string StackOf(const Call& call) const;

  std::map<uint64_t, GroupState> groups;
  // Unmatched calls, sorted by rank and then by serial.
  std::vector<Call> open;
  std::vector<Call> last;  // Each rank's last calls, in the same order.
  std::vector<Call> given_up;
  std::vector<Wait> waits;
  std::map<std::pair<int, int>, std::string> stacks;  // By rank and site.
  std::map<int, std::map<int, ThreadRole>> roles;     // By rank and thread.
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_TABLE_ENTRIES_H_
