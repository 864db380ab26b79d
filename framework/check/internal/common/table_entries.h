// What is on the board, as plain data.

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

// A record's first byte. The comments say what follows it.
enum class TableEntryType : char {
  kGroup,          // GroupRecord
  kMember,         // Note, of a rank that checks its calls in the group
  kHadFailedCall,  // Note: a call has failed or was given up
  kAborted,        // Note: a rank has aborted or reconfigured its backend
  kClosed,         // Note: a rank has shut down or destroyed its backend
  kBroken,         // Note: the checker has refused a call
  kOpenCall,       // Call, until all its peers have made theirs
  kAgreedCall,     // Call, one of a group's last
  kLastCall,       // Call, one of a rank's last
  kGivenUpCall,    // Call, which no peer need answer any more
  kWait,           // Wait
  kSite,           // Site
  kThread,         // ThreadNote
};

struct GroupRecord {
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

struct Wait {
  int rank = 0;
  int64_t serial = 0;  // Of the call.
  // 0 for a future, whose callbacks run when the call completes.
  int thread = 0;
  bool timed = false;
  // The call's, whose own record goes once all its peers have made theirs.
  uint64_t group = 0;
  int peer = kAnyRank;
  AddressRange future;  // Where the future is in the rank's memory.
};

struct Site {
  int rank = 0;
  int id = 0;
  std::string raw_stack;
};

// Of several roles that a thread has, the last in this list counts.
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

// The same in every process.
uint64_t KeyOf(TableEntryType type, uint64_t a, uint64_t b = 0, uint64_t c = 0);

template <typename T>
std::string ToTableEntry(TableEntryType type, const T& value) {
  constexpr size_t kUsualBytes = 200;
  std::string bytes;
  bytes.reserve(kUsualBytes);
  bytes += static_cast<char>(type);
  AppendBytes(value, bytes);
  return bytes;
}

template <typename T>
std::optional<T> FromTableEntry(std::string_view bytes) {
  return bytes.empty() ? std::nullopt : FromBytes<T>(bytes.substr(1));
}

struct GroupState {
  std::string name;
  std::vector<int> ranks;
  std::set<int> joined;
  bool had_failed_call = false;
  bool aborted = false;        // Then its calls may stay unanswered.
  bool lost_a_member = false;  // To a planned death or freeze.
  bool closed = false;
  bool broken = false;
  std::vector<Call> agreed;  // The oldest first.
};

// The whole board at one moment.
struct CallTableSnapshot {
  // Leaves out what is damaged, so that all ranks are below `world_size` and
  // all calls have their group.
  static CallTableSnapshot Parse(const std::vector<std::string>& all,
                                 int world_size);

  std::string StackOf(const Call& call) const;

  std::map<uint64_t, GroupState> groups;
  std::vector<Call> open;  // By rank, then the oldest first.
  std::vector<Call> last;  // Likewise.
  std::vector<Call> given_up;
  std::vector<Wait> waits;
  std::map<std::pair<int, int>, std::string> stacks;  // By rank and site.
  std::map<int, std::map<int, ThreadRole>> roles;     // By rank and thread.
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_COMMON_TABLE_ENTRIES_H_
