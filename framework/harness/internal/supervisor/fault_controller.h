// The supervisor's side of injected faults and delays.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FAULT_CONTROLLER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FAULT_CONTROLLER_H_

#include <cstddef>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline supervisor {

// A rank that reaches a planned fault or delay sends an InjectionRequest, and
// its thread waits for the reply. The controller kills or freezes the rank, or
// just withholds the reply. The injected delays of a schedule, which the code
// calls holds, end one at a time, whenever all ranks have gone as far as they
// can.
class FaultController {
 public:
  // An injected delay ends when no thread of any rank is running or in a timed
  // sleep, or after kLongestHold at most. Once the delays of a run add up to
  // kHoldBudget, that limit drops to kShortHold.
  static constexpr absl::Duration kLongestHold = absl::Milliseconds(500);
  static constexpr absl::Duration kHoldBudget = absl::Seconds(3);
  static constexpr absl::Duration kShortHold = absl::Milliseconds(20);
  // This is the only limit while a rank is being debugged. It counts from when
  // that rank was last stopped in its debugger.
  static constexpr absl::Duration kDebuggedHold = absl::Seconds(10);

  FaultController(RankProcesses& processes, TestRecord& record,
                  std::optional<int> debug_rank)
      : processes_(processes), record_(record), debug_rank_(debug_rank) {}

  // Carries out the InjectionRequest that has just been applied to the record.
  // The rank's thread waits for `reply`, and forever if the record ignored the
  // request.
  void Begin(ReplyFunction reply);

  // Resumes the ranks whose fault or delay is over. Returns the Uptime() at
  // which to call it again.
  absl::Duration Advance();

  // Returns the total time of injected delays, which the test's timeout leaves
  // out.
  absl::Duration time_held() const { return time_held_; }

  // Kills the ranks that are frozen permanently.
  void EndFrozen();

 private:
  struct Waiter {
    size_t injection;
    ReplyFunction reply;
    absl::Duration until;
  };

  absl::Duration AdvanceHolds();
  absl::Duration HoldLimit() const;
  bool AllIdle() const;
  void Release(const Waiter& waiter);

  RankProcesses& processes_;
  TestRecord& record_;
  const std::optional<int> debug_rank_;
  size_t begun_ = 0;  // How many of the record's injections have begun.
  std::vector<Waiter> faults_;
  std::vector<Waiter> holds_;
  absl::Duration time_held_;
  // When the first of `holds_` began, or the last one ended.
  absl::Duration held_since_;
  absl::Duration last_look_;
  int idle_looks_ = 0;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FAULT_CONTROLLER_H_
