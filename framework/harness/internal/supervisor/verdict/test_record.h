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
#include "lockstep/internal/monitor/first_cause.h"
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

// Trouble of the harness's own, such as a rank that could not be started.
struct HarnessError {
  std::string message;
  absl::Duration time;
};

// A fault or a hold of the script that a rank came to.
struct FiredInjection {
  int rank = 0;
  InjectionRequest request;
  absl::Duration time;
  std::optional<absl::Duration> end;  // When the rank was let go on.
};

// A process that outlived the ranks.
struct Leak {
  std::optional<int> rank;  // That started it, if that is known.
  std::string command;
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
  // Further failures are only counted.
  static constexpr size_t kMaxFailures = 1000;
  static constexpr size_t kMaxFailureBytes = size_t{1} << 20;
  // One more is a failure.
  static constexpr size_t kMaxProperties = 1000;

  // "the test body", "teardown (TearDown())".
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

  // Whether all ranks were connected, and it has been let go from there.
  bool HasBegun() const { return barriers > 0 && barrier != kStartBarrier; }
  bool IsAbsent() const { return absence != Absence::kNone; }

  bool expects_death = false;  // Whether the test expects it to die.
  Absence absence = Absence::kNone;
  EventCounts event_counts;

  Phase phase = Phase::kStartUp;
  std::string step = "starting the process";
  std::optional<std::string> barrier;  // Where it waits now.
  std::vector<int> barrier_ranks;      // For whom, ascending. Empty for all.
  bool barrier_has_payload = false;
  int barrier_thread = 0;
  int64_t barriers = 0;  // How many it has come to.

  std::vector<RankFailure> failures;
  size_t failure_bytes = 0;
  int64_t dropped_failures = 0;
  std::optional<absl::Duration> first_fatal;  // Exceptions are fatal too.
  std::optional<Skip> skip;
  std::map<std::string, std::string> properties;

  bool drew_unseeded = false;
  // How many checks among some ranks it took part in, and how many that it made
  // left it out, by those ranks. The list is empty where a null group stood for
  // them.
  std::map<std::vector<int>, int64_t> checks_made;
  std::map<std::vector<int>, int64_t> checks_left_to_others;

  // Since when its verdict waits for the futures of its calls.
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
  // What passed, as in "the deadline of 2s". Empty if a failure, a skip or a
  // deadlock made it pointless to wait.
  std::string deadline;
  std::vector<int> stuck;    // The ranks that were found to wait in vain.
  bool interrupted = false;  // By a signal to the supervisor.
};

struct TestRecord {
  // Whether the rank was still there when we stopped the test.
  bool WasStopped(const RankRecord& rank) const;

  bool DeadlinePassed() const { return stop && !stop->deadline.empty(); }
  bool Deadlocked() const { return stop && !stop->stuck.empty(); }

  // Whether the stop took the ranks by surprise, so that it matters where they
  // were.
  bool CutShort() const {
    return DeadlinePassed() || (stop && stop->interrupted);
  }
  bool AnyAbsent() const;
  bool AllAt(RankStage stage) const;

  bool spans_nodes = false;  // Then calls are compared after they were made.
  InjectionPlan injection_plan;
  std::vector<FiredInjection> injections;
  std::vector<Leak> leaks;

  std::vector<RankRecord> ranks;
  std::optional<Stop> stop;
  std::optional<HarnessError> error;

  // The checker's, at the stop or else at the end.
  CallTableSnapshot calls;
  int64_t checked_calls = 0;
  // Who waited for whom just before a wait last failed, as by a timeout.
  std::vector<Row> failed_waits;
};

// As if any rank might still act.
std::vector<RankState> StatesOf(const TestRecord& record);

// Enters a message from a rank. What a rank does after the stop is our doing,
// and is left out.
void Apply(const to_supervisor::Message& message, absl::Duration time, int rank,
           TestRecord& record);

void ApplyEnd(const ChildEnd& end, TestRecord& record);

// Takes it into account that absent ranks neither wait nor answer.
void ExcuseAbsent(const TestRecord& record, CallTableSnapshot& calls);

// The ranks' properties as one list. Where values differ, each gets the key
// "<key>.rank<N>", and the plain key has that of the lowest rank.
std::map<std::string, std::string> MergeProperties(const TestRecord& record);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_TEST_RECORD_H_
