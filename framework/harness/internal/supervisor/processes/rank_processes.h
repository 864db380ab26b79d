// The processes of a test's ranks, on whichever machines they are.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_PROCESSES_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_PROCESSES_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "lockstep/check/internal/common/journal.h"
#include "lockstep/check/internal/common/shared_call_table.h"
#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/process/fork_server.h"

namespace lockstep::internal::inline processes {

struct RankStartRequest {
  // The crew adds what depends on the rank's machine.
  Assignment assignment;
  int master_port = 0;
  std::string variables;  // A VariableBlock(), which wins over Lockstep's own.
  bool spawn = false;
  std::string under;  // A command to run under.
  bool on_the_terminal = false;
};

// Answers a request that came with a channel of its own. Until then, and for as
// long as it lives, the thread that asked waits.
using ReplyFunction = std::function<void(MessageType type, int64_t number,
                                         std::string_view text)>;

// By rank. It may outlive its crew.
using PageReader = std::function<std::vector<Journal::Page>()>;

// To destroy one ends its ranks and removes their directory.
class RankProcesses {
 public:
  class Events {
   public:
    virtual ~Events() = default;

    // `answer` is null unless it is a request whose channel arrived.
    virtual void OnMessage(int rank, Message message, ReplyFunction answer) = 0;
    virtual void OnOutput(int rank, std::string_view bytes) = 0;
    virtual void OnHangUp(int rank) = 0;
    // After all messages of that rank.
    virtual void OnEnd(const ChildEnd& end) = 0;
    virtual void OnLeak(Leak leak) = 0;
    virtual void OnError(const absl::Status& status) = 0;
    // An error after which some ends will never be told.
    virtual void OnLoss(const absl::Status& status) = 0;
  };

  virtual ~RankProcesses() = default;

  virtual absl::Status Start(RankStartRequest order) = 0;

  // It is no error if the rank is gone, as that has a story of its own.
  virtual absl::Status Send(int rank, MessageType type, int64_t number,
                            std::string_view text, const Fd& payload) = 0;

  virtual void Signal(absl::Span<const int> ranks, int signal) = 0;

  // Waits for events or an interruption, at most until the Uptime() `until`,
  // and tells of those that are there.
  virtual void Await(absl::Duration until, Events& events) = 0;

  // Empty if unknown.
  virtual std::vector<ThreadInfo> Threads(int rank) = 0;

  // The ranks stay, and it may be long until Renew().
  virtual void Rest() {}

  // Empties SharedDir(), for the next case of ranks that have stayed.
  virtual absl::Status Renew() = 0;

  // Kills all that is left, and tells of the last events. Look for leaks only
  // if all ranks have ended.
  virtual void End(bool find_leaks, Events& events) = 0;

  // With the calls of all ranks. Null if the checker is off.
  virtual const SharedCallTable* table() const = 0;

  virtual PageReader pages() const = 0;

  // Which ranks are on which node. Empty outside a cluster.
  virtual std::string PlacementText() const { return ""; }
};

}  // namespace lockstep::internal::inline processes

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_PROCESSES_H_
