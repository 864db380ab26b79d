// The messages between the supervisor and a rank.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_PROTOCOL_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_PROTOCOL_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/nccl_event.h"
#include "lockstep/check/internal/common/relaying_recorder.h"
#include "lockstep/faults/internal/injector.h"
#include "lockstep/harness/world.h"
#include "lockstep/internal/ipc/channel.h"
#include "lockstep/internal/monitor/child_messages.h"

namespace lockstep::internal::inline harness {

// The exit status of a rank that Lockstep itself cannot keep going.
inline constexpr int kGaveUpStatus = 199;

// The barrier at which the ranks wait for each other once they are connected.
inline constexpr std::string_view kStartBarrier = "the start barrier";

enum class StepKind : uint8_t { kStartUp, kBody, kTeardown };
constexpr bool IsValidEnum(StepKind step_kind) {
  return step_kind <= StepKind::kTeardown;
}

// Which node a rank runs on, and how it reaches the other ranks.
struct RankPlacement {
  int node = 0;
  int nodes = 0;  // 0 outside a cluster.
  int local_rank = 0;
  int local_size = 1;
  std::string address = "127.0.0.1";  // Where its peers can reach it.
  std::string interface;              // For Gloo, if the user has named one.
  std::string master = "127.0.0.1";
  // The port of the master's TCPStore. If it is 0, ranks use a file instead.
  int store_port = 0;
  std::string store_prefix;
};

// What has happened in a case before a rank's process starts.
struct CaseHistory {
  int phase = 0;
  int restarts = 0;  // Of this rank, in this phase.
  // The parent of SharedDir() in a case with several phases. Otherwise empty.
  std::filesystem::path dir;
};

// The first message to a rank, with all that it needs to know.
struct Assignment {
  std::string test;  // "Suite.Name"
  int rank = 0;
  int world_size = 1;
  Backend backend = Backend::kGloo;
  NcclMode nccl_mode = NcclMode::kLazyAndEager;
  bool group = true;
  int threads = 1;
  uint64_t seed = 0;
  bool same_seed = false;  // Whether the world has SameSeed().
  // No rank lives longer than this, so a longer timeout never fires.
  absl::Duration longest_life;
  // A directory for these ranks alone, inside the fork server's.
  std::filesystem::path dir;
  // The parent of SharedDir(). It is `dir`, unless a cluster's nodes share one.
  std::filesystem::path common_dir;
  int supervisor_pid = 0;
  bool await_debugger = false;
  InjectionPlan injection_plan;
  RankPlacement placement;
  bool check_calls = false;    // Whether the checker is on.
  bool may_be_reused = false;  // Whether another case may follow this one.
  bool prestarted = false;     // Whether the case before may still be running.
  CaseHistory history;
};

// Returns the seed from which LibTorch's generators start in the rank.
uint64_t GeneratorSeed(const Assignment& assignment);

std::filesystem::path SharedDirIn(const std::filesystem::path& common_dir);

// The shared memory that comes with an Assignment.
struct SharedFiles {
  Fd journal;
  Fd table;  // Valid only if the checker is on.
};

bool SendAssignment(const Channel& channel, const Assignment& assignment,
                    const SharedFiles& files);
absl::StatusOr<Assignment> ReceiveAssignment(const Channel& channel,
                                             SharedFiles& files);

namespace to_rank {

// Comes with a bundle of all ranks' payloads, if they brought any.
struct BarrierPassed {
  std::string mistake;       // If it is not empty, the rank throws it.
  int64_t first_number = 0;  // Of those that the ranks have asked for.
};

// The two replies to CaseFinished.
struct NextCase {
  std::string test;
  bool may_be_reused = false;
};
struct TearDown {};

// The reply to Finished.
struct MayExit {
  bool orderly = false;  // Whether all ranks have finished and none has failed.
};

// The reply to PortRequest.
struct PortReply {
  int port = 0;  // 0 if there is an error.
  std::string error;
};

// The reply to InjectionRequest, AwaitCase and AwaitFutures.
struct Resume {};

using Message =
    std::variant<BarrierPassed, NextCase, TearDown, MayExit, PortReply, Resume>;

}  // namespace to_rank

namespace to_supervisor {

// The rank is about to run a piece of the user's code, such as "SetUp()".
struct Step {
  StepKind kind = StepKind::kStartUp;
  std::string name;
};

// GoogleTest has recorded a failure. The checker bypasses GoogleTest, and sends
// a bare Finding instead.
struct AssertionFailed {
  std::string file;
  int line = 0;
  Finding finding;
  bool fatal = false;
};

struct Skipped {
  std::string file;
  int line = 0;
  std::string message;
};

struct Property {
  std::string key;
  std::string value;
};

// Comes with a payload for the other ranks if `ranks` is not empty.
struct EnterBarrier {
  std::string call;        // Such as "Sync()". All ranks must agree on it.
  std::vector<int> ranks;  // Those that take part, ascending. Empty for all.
  int thread = 0;          // The waiting thread, or 0 if deadlocks are allowed.
  int numbers = 0;         // How many numbers the ranks need for new groups.
};

struct PortRequest {
  int index = 0;
};

// A prestarted rank waits until its case begins.
struct AwaitCase {};

// The rank waits until the futures of its calls have completed.
struct AwaitFutures {};

// The rank has drawn from a generator that the test did not seed.
struct DrewUnseeded {};

// The rank has come to a check that only some ranks take part in.
struct CheckAmong {
  std::vector<int> ranks;  // Empty if this rank does not know them.
  bool takes_part = false;
};

// A rank that may be reused has finished its case, but has not yet torn down
// its suite and the environments.
struct CaseFinished {
  bool failed = false;  // Whether GoogleTest knows of a failure.
  // Whether an environment or SetUpTestSuite() used SharedDir() or Store().
  bool set_up_used_case_state = false;
};

// The rank has torn everything down, and waits for permission to exit.
struct Finished {
  bool failed = false;  // Whether GoogleTest knows of a failure.
};

using Message =
    ChildMessage<Step, AssertionFailed, Skipped, Property, Finding,
                 EnterBarrier, PortRequest, InjectionRequest, AwaitCase,
                 AwaitFutures, DrewUnseeded, CheckAmong, EventCounts,
                 RecorderEvent, NcclEvent, CaseFinished, Finished>;

// Returns whether the message comes with a channel of its own for the reply.
// That lets another thread of the rank wait at a barrier meanwhile.
bool HasReplyChannel(const Message& message);

}  // namespace to_supervisor

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_PROTOCOL_H_
