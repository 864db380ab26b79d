// The supervisor's side of faults and schedules: kills, freezes and holds the
// ranks that have come to a cue, and lets them go on.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FAULT_CONTROLLER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FAULT_CONTROLLER_H_

#include <cstddef>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline supervisor {

class FaultController {
 public:
  // A hold ends when no thread of any rank is running or in a timed sleep, or
  // after the first of these times. Once a run's holds have taken the second,
  // it ends after the third.
  static constexpr absl::Duration kLongestHold = absl::Milliseconds(500);
  static constexpr absl::Duration kHoldBudget = absl::Seconds(3);
  static constexpr absl::Duration kShortHold = absl::Milliseconds(20);
  // The only limit while a rank is debugged, counted from when it last stood
  // still in its debugger.
  static constexpr absl::Duration kDebuggedHold = absl::Seconds(10);

  FaultController(RankProcesses& processes, TestRecord& record,
                  std::optional<int> debug_rank)
      : processes_(processes), record_(record), debug_rank_(debug_rank) {}

  // For a cue that has just been applied to the record. Its thread waits on
  // `reply`, for ever if the record has left the cue out.
  void Begin(ReplyFunction reply);

  // Lets go on those that may. Returns the Uptime() at which to call it again.
  absl::Duration Advance();

  // For how long ranks have been held, which is no fault of the test's.
  absl::Duration time_held() const { return time_held_; }

  // Kills the ranks that are frozen for ever.
  void EndFrozen();

 private:
  struct Waiter {
    size_t injection;
    ReplyFunction reply;
    absl::Duration until;
  };

  absl::Duration AdvanceHolds();
  absl::Duration HoldLimit() const;
  bool AllAtRest() const;
  void Release(const Waiter& waiter);

  RankProcesses& processes_;
  TestRecord& record_;
  const std::optional<int> debug_rank_;
  size_t begun_ = 0;  // Of the happenings.
  std::vector<Waiter> faults_;
  std::vector<Waiter> holds_;
  absl::Duration time_held_;
  absl::Duration held_since_;  // Or since the last hold ended.
  absl::Duration last_look_;
  int restful_looks_ = 0;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FAULT_CONTROLLER_H_
