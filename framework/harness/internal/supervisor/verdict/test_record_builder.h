// Builds a TestRecord event by event, for tests of the policy and the verdict.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_TEST_RECORD_BUILDER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_TEST_RECORD_BUILDER_H_

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline verdict {

// Starts with all ranks in the body, and the clock at one second. Each event
// comes a millisecond after the last.
class TestRecordBuilder {
 public:
  explicit TestRecordBuilder(int world_size) {
    record_.ranks.resize(world_size);
    for (RankRecord& rank : record_.ranks) rank.step_kind = StepKind::kBody;
  }

  TestRecordBuilder& Sends(int rank, const to_supervisor::Message& message) {
    Apply(message, Tick(), rank, record_);
    return *this;
  }

  TestRecordBuilder& Fails(int rank, const std::string& message, int line = 1) {
    return Sends(rank,
                 to_supervisor::AssertionFailed{
                     "a.cc", line, {Kind::kAssertion, "failed", message}});
  }
  TestRecordBuilder& Throws(int rank, const std::string& message) {
    return Sends(rank, ExceptionThrown{"Error", message});
  }
  TestRecordBuilder& Faults(int rank, int signal) {
    return Sends(rank, CrashReport(crash_report::FatalSignal{signal}));
  }
  TestRecordBuilder& Skips(int rank, const std::string& reason = "") {
    return Sends(rank, to_supervisor::Skipped{"a.cc", 1, reason});
  }
  TestRecordBuilder& Waits(int rank, const std::string& call = "Sync()",
                           const std::vector<int>& among = {}) {
    return Sends(rank, to_supervisor::EnterBarrier{call, among});
  }
  TestRecordBuilder& TearsDown(int rank) {
    return Sends(rank, to_supervisor::Step{StepKind::kTeardown, "TearDown()"});
  }
  TestRecordBuilder& FinishesCase(int rank) {
    return Sends(rank, to_supervisor::CaseFinished());
  }
  TestRecordBuilder& Finishes(int rank) {
    return Sends(rank, to_supervisor::Finished());
  }
  TestRecordBuilder& Ends(int rank, ExitStatus status = ExitStatus::Exited(0)) {
    ApplyEnd({.id = rank, .status = status, .time = Tick()}, record_);
    return *this;
  }
  TestRecordBuilder& Leaves(int rank) { return Finishes(rank).Ends(rank); }

  TestRecordBuilder& IsStopped(const std::string& deadline = "") {
    record_.stop = {.time = Tick(), .deadline = deadline};
    return *this;
  }
  TestRecordBuilder& Pauses(absl::Duration time) {
    now_ += time;
    return *this;
  }

  // Returns the time of the last event.
  absl::Duration now() const { return now_; }
  const TestRecord& record() const { return record_; }

 private:
  absl::Duration Tick() { return now_ += absl::Milliseconds(1); }

  TestRecord record_;
  absl::Duration now_ = absl::Seconds(1);
};

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_TEST_RECORD_BUILDER_H_
