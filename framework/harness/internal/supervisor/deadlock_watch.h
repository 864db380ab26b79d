// Detects deadlocks in a running test.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_DEADLOCK_WATCH_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_DEADLOCK_WATCH_H_

#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/internal/common/shared_call_table.h"
#include "lockstep/check/internal/supervisor/nccl/watch.h"
#include "lockstep/check/internal/supervisor/stuck_watch.h"
#include "lockstep/harness/internal/common/protocol.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/harness/internal/supervisor/stall_notice.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline supervisor {

// Each look copies the checker's call table, adds what the record knows of
// barriers and injections, and hands both to a StuckWatch, which also samples
// the threads of the waiting ranks. policy.h then decides whether the stuck
// ranks are a reason to stop the test. It also has an NcclWatch apply NCCL's
// rules of order, which need no rank to be stuck.
class DeadlockWatch {
 public:
  // The checker must be on, so that `processes` has a call table.
  // `nccl` lasts as long as the ranks, as their connections do.
  DeadlockWatch(RankProcesses& processes, NcclWatch& nccl, Backend backend);

  // These two pass on to NCCL's rules what the ranks do. Call the first after
  // the message has been entered into `record`.
  void OnMessage(int rank, const to_supervisor::Message& message,
                 const TestRecord& record);
  void OnBarrierPassed(const std::vector<int>& ranks);

  // Returns how the ranks hang on NCCL, if the test must be stopped for that.
  // With `at_once`, it does not wait for further calls.
  std::optional<Finding> FindNcclHang(const TestRecord& record, bool at_once);

  // Returns the Uptime() at which to call Look() again.
  absl::Duration next_look() const { return next_look_; }

  // Returns the stuck ranks if the test must be stopped for them, or an error
  // if the call table has been overwritten. It also prints what a StallWatch
  // says.
  absl::StatusOr<std::vector<int>> Look(const TestRecord& record);

  // Returns who waited for whom at the last look before a wait failed, for
  // example by a timeout of its group. `calls` is a current snapshot.
  const std::vector<Row>& FailedWaits(const CallTableSnapshot& calls);

 private:
  std::vector<int> FindStuck(const TestRecord& record,
                             const CallTableSnapshot& calls);

  RankProcesses& processes_;
  NcclWatch& nccl_;
  const bool uses_gpus_;
  StallWatch stalls_;
  // The last time at which no rank seemed stuck.
  absl::Duration last_progress_time_;
  absl::Duration next_look_;
  StuckWatch watch_;
  std::vector<Row> last_waits_;  // The waits at the last look.
  std::vector<Row> failed_waits_;
};

// Returns a snapshot of the table. It may be slightly inconsistent if a rank
// keeps the table locked.
absl::StatusOr<CallTableSnapshot> ReadCallTable(const SharedCallTable& table,
                                                const TestRecord& record);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_DEADLOCK_WATCH_H_
