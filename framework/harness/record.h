// What the supervisor knows of one run of a test, as plain data. All times are
// values of Uptime().

#ifndef LOCKSTEP_HARNESS_RECORD_H_
#define LOCKSTEP_HARNESS_RECORD_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/deadlock.h"
#include "lockstep/check/problem.h"
#include "lockstep/check/records.h"
#include "lockstep/harness/protocol.h"
#include "lockstep/process/channel.h"
#include "lockstep/process/exit_status.h"

namespace lockstep::internal {

// A failure, an exception or a skip that a rank reported.
struct Result {
  MessageType type = kNonFatalFailure;
  std::string file;
  int line = 0;
  std::string message;
  std::string exception_type;
  std::string raw_stack;
  std::string where;  // RankRecord::Where() at the time.
  absl::Duration time;
  std::optional<Problem> problem;  // If the checker found it.
};

struct RankEnd {
  ExitStatus status;
  absl::Duration time;
};

// A fault, as the rank's handler announced it.
struct Fault {
  int signal = 0;
  std::string where;
  absl::Duration time;
};

// Trouble of the harness's own, such as a rank that could not be started.
struct HarnessError {
  std::string message;
  absl::Duration time;
};

struct RankRecord {
  // Further failures are only counted.
  static constexpr size_t kMaxFailures = 1000;
  static constexpr size_t kMaxFailureBytes = size_t{1} << 20;

  // "the test body", "teardown (TearDown())".
  std::string Where() const;

  // Whether it delivered a verdict, of any kind, and then exited with 0. One
  // thread can get that far while another crashes.
  bool EndedInOrder() const {
    return finished && end && end->status.ok() && !fault;
  }

  int main_thread = 0;
  Phase phase = Phase::kStartUp;
  std::string step = "starting the process";
  std::optional<std::string> barrier;  // Where it waits now.
  std::vector<int> barrier_ranks;      // For whom, ascending. Empty for all.
  int barrier_thread = 0;
  int64_t barriers = 0;  // How many it has come to.

  std::vector<Result> failures;
  size_t failure_bytes = 0;
  int64_t dropped_failures = 0;
  std::optional<absl::Duration> first_fatal;  // Exceptions are fatal too.
  std::optional<Result> skip;
  std::map<std::string, std::string> properties;

  std::optional<absl::Duration> finished;  // When it delivered its verdict.
  bool may_exit = false;

  std::string last_words;
  std::optional<Fault> fault;
  std::optional<std::string> final_stack;
  std::optional<std::string> requested_stack;
  std::optional<RankEnd> end;

  std::optional<HarnessError> error;
};

struct Stop {
  absl::Duration time;
  // What passed, as in "the deadline of 2s". Empty if a failure, a skip or a
  // deadlock made it pointless to wait.
  std::string deadline;
  std::vector<int> stuck;  // The ranks that were found to wait in vain.
};

struct TestRecord {
  // Whether the rank was still there when we stopped the test.
  bool WasStopped(const RankRecord& rank) const;

  bool DeadlinePassed() const { return stop && !stop->deadline.empty(); }
  bool Deadlocked() const { return stop && !stop->stuck.empty(); }

  std::vector<RankRecord> ranks;
  std::optional<Stop> stop;
  std::optional<HarnessError> error;

  // The checker's, at the stop or else at the end.
  Records calls;
  int64_t checked_calls = 0;
};

// As if any rank might still act.
std::vector<RankState> StatesOf(const TestRecord& record);

// Enters a message from a rank. What a rank does after the stop is our doing,
// and is left out.
void Apply(const Message& message, int rank, TestRecord& record);

// The ranks' properties as one list. Where values differ, each gets the key
// "<key>.rank<N>", and the plain key has that of the lowest rank.
std::map<std::string, std::string> MergeProperties(const TestRecord& record);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_RECORD_H_
