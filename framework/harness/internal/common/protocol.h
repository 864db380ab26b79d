// What the supervisor and a rank say to each other.

#ifndef LOCKSTEP_HARNESS_INTERNAL_COMMON_PROTOCOL_H_
#define LOCKSTEP_HARNESS_INTERNAL_COMMON_PROTOCOL_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lockstep/faults/internal/injector.h"
#include "lockstep/harness/world.h"
#include "lockstep/internal/ipc/channel.h"

namespace lockstep::internal::inline harness {

// The exit status of a rank that Lockstep itself cannot keep going.
inline constexpr int kGaveUpStatus = 199;

// The comments give each message's number; texts; descriptors.
enum MessageType {
  // From the supervisor.
  kAssignment,     // Always the first. See SendAssignment().
  kBarrierPassed,  // ; why it was a mistake, if it was; the bundle, if any
  kMayExit,        // 1 if all ranks finished and none failed
  // The other answers to ranks that would stay.
  kNextCase,  // 1 if they may stay after that too; its name
  kTearDown,

  // From a rank.
  kStarted,          // its process id
  kStep,             // Phase; what it is about to run
  kNonFatalFailure,  // line; file, message
  kFatalFailure,     // line; file, message
  kException,        // line; file, message, type, raw stack
  kSkip,             // line; file, message
  kProperty,         // ; key, value
  kProblem,          // ; the bytes of a Problem
  // the thread, or 0 if it may wait in vain; the call, such as "Sync()", on
  // which all must agree, and the ranks that meet, as "0,2", unless all do; a
  // parcel for them, if any
  kBarrier,
  kPortRequest,       // index; ; a channel for the kPortReply
  kInjectionRequest,  // ; the bytes of a InjectionRequest; a channel for the
                      // kGoOn
  kAwaitFutures,      // ; ; a channel for the kGoOn
  kDrewUnseeded,      // The rank has drawn from a generator that only we had
                      // seeded.
  // 1 if the rank takes part in a check among some ranks, and 0 if it is left
  // out; those ranks, as "0,2", if it knows them
  kCheckAmong,
  kEventCounts,      // ; the bytes of a EventCounts
  kSanitizerReport,  // ; its summary
  kRecorderEvent,    // ; the bytes of an RecorderEvent
  // 1 if GoogleTest knows of a failure; kWouldStay if so, and any text if its
  // set-up has used SharedDir() or Store()
  kFinished,
  kLastWords,       // ; what made it call std::terminate()
  kFatalSignal,     // signal
  kRecovered,       // A handler of the program's own mended that fault.
  kFinalStack,      // ; raw stack at a fatal signal or at exit()
  kRequestedStack,  // ; raw stack

  kPortReply,  // port, or 0; why there is none
  kGoOn,
};

enum class Phase { kStartUp, kBody, kTeardown };

// Longer messages of failures and values of properties lose their middle.
inline constexpr size_t kMaxTextBytes = size_t{64} * 1024;

// The barrier at which the ranks meet once they are connected.
inline constexpr std::string_view kStartBarrier = "the start barrier";

inline constexpr std::string_view kWouldStay = "would stay";

// Where a rank is.
struct RankPlacement {
  int node = 0;
  int nodes = 0;  // 0 outside a cluster.
  int local_rank = 0;
  int local_size = 1;
  std::string address = "127.0.0.1";  // At which its peers reach it.
  std::string interface;              // For Gloo, if the user has named one.
  std::string master = "127.0.0.1";
  // Of the master's TCPStore. With 0, ranks meet through files.
  int store_port = 0;
  std::string store_prefix;
};

// All that a rank needs to know.
struct Assignment {
  std::string test;  // "Suite.Name"
  int rank = 0;
  int world_size = 1;
  Backend backend = Backend::kGloo;
  bool group = true;
  int threads = 1;
  uint64_t seed = 0;
  bool same_seed = false;  // Whether the world has SameSeed().
  // No rank lives longer, so a timeout above this never fires.
  absl::Duration longest_life;
  // For these ranks alone. The fork server's scratch directory is its parent.
  std::filesystem::path dir;
  // SharedDir() is below it. It is `dir`, unless a cluster's nodes share one.
  std::filesystem::path common_dir;
  int supervisor = 0;  // Its process id.
  bool await_debugger = false;
  InjectionPlan injection_plan;
  RankPlacement placement;
  bool may_stay = false;  // For another case.
};

// The seed from which LibTorch's generators start in the assigned rank.
uint64_t GeneratorSeed(const Assignment& assignment);

std::string AssignmentBytes(const Assignment& assignment);
std::optional<Assignment> ParseAssignment(std::string_view bytes);

// Memory that the ranks share with the supervisor.
struct SharedFiles {
  Fd journal;
  Fd table;  // Not valid if the checker is off.
};

std::filesystem::path SharedDirIn(const std::filesystem::path& common_dir);

bool SendAssignment(const Channel& channel, const Assignment& assignment,
                    const SharedFiles& files);
absl::StatusOr<Assignment> ReceiveAssignment(const Channel& channel,
                                             SharedFiles& files);

}  // namespace lockstep::internal::inline harness

#endif  // LOCKSTEP_HARNESS_INTERNAL_COMMON_PROTOCOL_H_
