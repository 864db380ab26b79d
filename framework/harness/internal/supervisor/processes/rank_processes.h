// The processes of a test's ranks, on whichever machines they are.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_PROCESSES_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_PROCESSES_H_

#include <functional>
#include <string>
#include <variant>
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
  // RankProcesses fills in the fields that depend on the rank's machine.
  Assignment assignment;
  int master_port = 0;
  std::string variables;  // A VariableBlock(), which overrides Lockstep's own.
  bool spawn = false;
  std::string run_under;  // A command such as "gdb --args", or empty.
  bool on_the_terminal = false;
};

namespace rank_event {

struct Output {
  int rank = 0;
  std::string bytes;
};

// The rank has closed its channel.
struct HungUp {
  int rank = 0;
};

// A failure of Lockstep's own machinery.
struct Error {
  std::string message;
  // Whether contact with some ranks is lost, so that no ChildEnd will come.
  bool ranks_lost = false;
};

}  // namespace rank_event

// Anything that can happen to ranks other than a message. The id of a ChildEnd
// is the rank, and it comes after all messages of that rank.
using RankEvent = std::variant<rank_event::Output, rank_event::HungUp, ChildEnd,
                               Leak, rank_event::Error>;

inline RankEvent ErrorEvent(const absl::Status& status) {
  return rank_event::Error{.message = std::string(status.message())};
}

inline RankEvent RanksLostEvent(const absl::Status& status) {
  return rank_event::Error{.message = std::string(status.message()),
                           .ranks_lost = true};
}

// Replies to a request that came with a channel of its own. The thread that
// asked waits until this function is called or destroyed.
using ReplyFunction = std::function<void(const to_rank::Message& reply)>;

// Returns the journal of each rank. It may outlive the RankProcesses.
using JournalReader = std::function<std::vector<Journal::Page>()>;

// The interface through which a TestRun starts, signals and hears from ranks.
// It holds no policy. LocalRankProcesses implements it for one machine. On a
// cluster, node 0 has an implementation that forwards each call to the
// LocalRankProcesses on the rank's node, and receives that one's events, so the
// TestRun is the same in both cases. There are no threads: events are delivered
// only from within Await() and End(). The destructor kills the ranks and
// removes their directory.
class RankProcesses {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;

    // `reply` is null unless the message is a request whose channel arrived.
    virtual void OnMessage(int rank, Received<to_supervisor::Message> received,
                           ReplyFunction reply) = 0;
    virtual void OnEvent(RankEvent event) = 0;
  };

  virtual ~RankProcesses() = default;

  virtual absl::Status Start(RankStartRequest request) = 0;

  // `payload` may be invalid. It is no error if the rank is gone, because its
  // end is reported separately.
  virtual absl::Status Send(int rank, const to_rank::Message& message,
                            const Fd& payload) = 0;

  virtual void Signal(absl::Span<const int> ranks, int signal) = 0;

  // Waits for events or an interruption, at most until the Uptime() `until`,
  // and delivers the events that have arrived.
  virtual void Await(absl::Duration until, Listener& listener) = 0;

  // Returns what the rank's threads are doing, or nothing if that is unknown.
  virtual std::vector<ThreadInfo> Threads(int rank) = 0;

  // Announces that the ranks are kept for another case, and that Await() may
  // not be called for a long time.
  virtual void Suspend() {}

  // Empties SharedDir() for the next case, and undoes Suspend().
  virtual absl::Status PrepareForCase() = 0;

  // Kills every process that is left, and delivers the last events. Set
  // `find_leaks` only if all ranks have ended.
  virtual void End(bool find_leaks, Listener& listener) = 0;

  // Returns the calls of all ranks, or null if the checker is off.
  virtual const SharedCallTable* table() const = 0;

  virtual JournalReader journal_reader() const = 0;

  // Says which ranks are on which node. It is empty outside a cluster.
  virtual std::string PlacementText() const { return ""; }
};

}  // namespace lockstep::internal::inline processes

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_RANK_PROCESSES_H_
