// What the supervisor knows of one run of a test, as plain data. All times are
// values of Uptime().

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_TEST_RECORD_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_TEST_RECORD_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/table_entries.h"
#include "lockstep/check/internal/supervisor/deadlock.h"
#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/internal/monitor/supervisor/first_cause.h"
#include "lockstep/internal/process/fork_server_protocol.h"

namespace lockstep::internal::inline verdict {

// A finding on one rank, with when and where it happened.
struct RankFailure {
  int rank = 0;
  Finding finding;
  FailureTiming timing;
  std::string where;  // RankRecord::Where() at the time.
  std::string file;   // Empty if unknown.
  int line = 0;
  std::string raw_stack;
  std::string why_no_stack;
  bool from_checker = false;
  // Whether it is an exception that only repeats an earlier failure.
  bool already_reported = false;
};

// A GTEST_SKIP() of a rank.
struct Skip {
  std::string file;
  int line = 0;
  std::string message;
  absl::Duration time;
};

// An error of the harness's own, such as a rank that could not be started.
struct HarnessError {
  std::string message;
  absl::Duration time;
};

// An injected fault or delay that a rank has reached.
struct FiredInjection {
  int rank = 0;
  InjectionRequest request;
  absl::Duration time;
  std::optional<absl::Duration> end;  // When the rank was resumed.
};

// A process that outlived the ranks.
struct Leak {
  std::optional<int> rank;  // The rank that started it, if that is known.
  std::string command;
  // Whether it is in the process group of that rank's last process.
  bool of_last_process = false;
};

// Why the test goes on without a rank.
enum class Absence { kNone, kKilled, kFrozen, kDied };

// The life cycle of a rank within one case. A rank only moves forward:
//
//   kRunning ----------------------------------+
//       |  with ReuseRanks()                   v
//   kCaseFinished ---> kTearingDown ---> kFinished ---> kExiting
//       |
//   kKept  (it is kRunning again in the record of the next case)
//
// A message from the rank leads to kCaseFinished or kFinished. The supervisor's
// reply leads on from there. A rank can die at any stage, and then keeps it.
enum class RankStage {
  kRunning,
  kCaseFinished,  // It waits to hear whether it gets another case.
  kKept,          // It waits for the next case.
  kTearingDown,   // It tears down its suite and the environments.
  kFinished,      // It waits for permission to exit.
  kExiting,
};

struct RankRecord : ChildProcess {
  // Failures beyond these limits are only counted.
  static constexpr size_t kMaxFailures = 1000;
  static constexpr size_t kMaxFailureBytes = size_t{1} << 20;
  // Recording more properties than this fails the test.
  static constexpr size_t kMaxProperties = 1000;

  // Returns a text such as "the test body" or "teardown (TearDown())".
  std::string Where() const;

  // Returns whether the rank has delivered a verdict of any kind, and has no
  // more of the user's code to run in this case.
  bool HasFinished() const {
    return stage != RankStage::kRunning && stage != RankStage::kTearingDown;
  }

  // Returns whether the rank has finished, and then exited with 0 or was kept.
  // One thread can get that far while another crashes, which does not count.
  bool EndedInOrder() const {
    const bool exited =
        stage >= RankStage::kFinished && end && end->status.ok();
    return (exited || stage == RankStage::kKept) && !fatal_signal;
  }

  // Returns whether the rank has passed the start barrier.
  bool HasBegun() const { return barriers > 0 && barrier != kStartBarrier; }
  bool IsAbsent() const { return absence != Absence::kNone; }

  bool expects_death = false;  // Whether the test expects it to die.
  Absence absence = Absence::kNone;
  // How often a fault has killed it in order to restart it, and whether its
  // next process has yet to be started.
  int restarts = 0;
  bool awaits_restart = false;
  EventCounts event_counts;

  StepKind step_kind = StepKind::kStartUp;
  std::string step = "starting the process";
  std::optional<std::string> barrier;  // The call in which it waits.
  std::vector<int> barrier_ranks;      // Those it waits for. Empty for all.
  bool barrier_has_payload = false;
  int barrier_thread = 0;
  int barrier_numbers = 0;
  int64_t barriers = 0;  // How many barriers it has reached.

  std::vector<RankFailure> failures;
  size_t failure_bytes = 0;
  int64_t dropped_failures = 0;
  std::optional<absl::Duration> first_fatal;  // Exceptions are fatal too.
  std::optional<Skip> skip;
  std::map<std::string, std::string> properties;

  bool drew_unseeded = false;
  // These count the checks among only some ranks that this rank took part in,
  // and those that it was left out of. The key lists the ranks of the check,
  // and is empty where a null group stood for them.
  std::map<std::vector<int>, int64_t> checks_made;
  std::map<std::vector<int>, int64_t> checks_left_to_others;

  // When the rank began to wait for the futures of its calls, if it still does.
  std::optional<absl::Duration> awaits_futures;
  RankStage stage = RankStage::kRunning;
  absl::Duration finish_time;  // When it last delivered a verdict.
  // Whether set-up used SharedDir() or Store(). Such ranks cannot be reused.
  bool set_up_used_case_state = false;

  std::string fatal_signal_where;  // Where() at the time of `fatal_signal`.
  std::optional<absl::Duration> hung_up;  // When its channel was closed.

  std::optional<HarnessError> error;
};

struct Stop {
  absl::Duration time;
  // Names the deadline that passed, as in "the deadline of 2s". It is empty if
  // a failure, a skip or a deadlock made it pointless to wait.
  std::string deadline;
  std::vector<int> stuck;    // The ranks that were found to be deadlocked.
  bool interrupted = false;  // Whether the supervisor got a signal.
};

// The only input of the policy, the verdict and the report. TestRun fills it in
// while the case runs, and each case gets a new one.
struct TestRecord {
  // Returns whether the rank was still alive when we stopped the test.
  bool WasStopped(const RankRecord& rank) const;

  bool DeadlinePassed() const { return stop && !stop->deadline.empty(); }
  bool Deadlocked() const {
    return stop && (!stop->stuck.empty() || nccl_hang);
  }

  // Returns whether a deadline or a signal stopped the test, so that the report
  // must show where the ranks were.
  bool CutShort() const {
    return DeadlinePassed() || (stop && stop->interrupted);
  }
  // Returns whether a rank is absent, or was restarted.
  bool LostAProcess() const { return Losses() > 0; }
  // Counts the absent ranks and the restarts.
  int Losses() const;
  bool AllAt(RankStage stage) const;
  // `fault` is an index in the plan's faults.
  bool HasFired(int fault) const;

  // When the run began. Prestarted ranks are older.
  absl::Duration start_time;
  // Whether the ranks have passed the start barrier together.
  bool has_begun = false;
  // If this is set, calls were compared only after they were made.
  bool spans_nodes = false;
  InjectionPlan injection_plan;
  std::vector<FiredInjection> injections;
  std::vector<Leak> leaks;
  // The value of Losses() when all remaining ranks last passed a barrier.
  int losses_at_last_meeting = 0;

  std::vector<RankRecord> ranks;
  std::optional<Stop> stop;
  std::optional<HarnessError> error;

  // The checker's table at the stop, or else at the end of the test.
  CallTableSnapshot calls;
  int64_t checked_calls = 0;
  // How the ranks' calls break NCCL's rules of order, if they do.
  std::optional<Finding> nccl_hang;
  // Who waited for whom just before a wait last failed, for example by a
  // timeout.
  std::vector<Row> failed_waits;
};

// Returns the states of the ranks for the deadlock analysis, assuming that any
// of them may still act.
std::vector<RankState> StatesOf(const TestRecord& record);

// Enters a message from a rank. Whatever a rank does after the stop was caused
// by the stop, so only its stacks are entered then.
void Apply(const to_supervisor::Message& message, absl::Duration time, int rank,
           TestRecord& record);

// Lets `ranks` leave their barrier.
void ApplyBarrierPassed(const std::vector<int>& ranks, TestRecord& record);

void ApplyEnd(const ChildEnd& end, TestRecord& record);

// Returns whether the rank's killed process is gone, so that the next can
// start.
bool MayRestart(const RankRecord& rank);

// Forgets that process. What it has reported still counts for the verdict.
void ApplyRestart(int rank, absl::Duration time, TestRecord& record);

// Parses a copy of the call table, and adjusts it for the absent ranks, which
// neither wait nor answer.
CallTableSnapshot ParseCalls(const std::vector<std::string>& table,
                             const TestRecord& record);

// Returns the ranks' properties as one list. Where their values differ, each
// gets the key "<key>.rank<N>", and the plain key has the value of the lowest
// rank.
std::map<std::string, std::string> MergeProperties(const TestRecord& record);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_TEST_RECORD_H_
