// Looks at a running test from time to time, for ranks that wait in vain.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_DEADLOCK_WATCH_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_DEADLOCK_WATCH_H_

#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/internal/common/shared_call_table.h"
#include "lockstep/check/internal/supervisor/stuck_watch.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline supervisor {

class DeadlockWatch {
 public:
  // `crew` must have a board.
  explicit DeadlockWatch(RankProcesses& processes);

  // An Uptime().
  absl::Duration next_look() const { return next_look_; }

  // Returns the stuck ranks if the test is to be stopped for them, or an
  // error if the board has been overwritten.
  absl::StatusOr<std::vector<int>> Look(const TestRecord& record);

  // Who waited for whom at the last look before a wait failed, as by a timeout
  // of its group. `calls` are the records as they are now.
  const std::vector<Row>& FailedWaits(const CallTableSnapshot& calls);

 private:
  std::vector<int> FindStuck(const TestRecord& record,
                             const CallTableSnapshot& calls);

  RankProcesses& processes_;
  absl::Duration last_hope_;  // When no rank seemed stuck.
  absl::Duration next_look_;
  StuckWatch watch_;
  std::vector<Row> last_waits_;  // At the last look.
  std::vector<Row> failed_waits_;
};

// The board as it is now, or nearly so if a rank keeps it locked.
absl::StatusOr<CallTableSnapshot> ReadCallTable(const SharedCallTable& table,
                                                const TestRecord& record);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_DEADLOCK_WATCH_H_
