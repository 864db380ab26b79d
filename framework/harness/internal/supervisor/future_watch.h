// Holds back the verdict of a rank that is done with its test until the futures
// of its calls have completed and their callbacks have run.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FUTURE_WATCH_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FUTURE_WATCH_H_

#include <map>

#include "absl/time/time.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"

namespace lockstep::internal::inline supervisor {

class FutureWatch {
 public:
  FutureWatch(RankProcesses& processes, TestRecord& record)
      : processes_(processes), record_(record) {}

  // Handles the AwaitFutures message that has just been applied to the record.
  // The rank waits for `reply`.
  void Begin(int rank, ReplyFunction reply);

  // Resumes the ranks that are done with their futures. Returns the Uptime() at
  // which to call it again.
  absl::Duration Advance();

 private:
  RankProcesses& processes_;
  TestRecord& record_;
  std::map<int, ReplyFunction> waiting_;  // By rank.
  absl::Duration last_arrival_;
  absl::Duration next_look_;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_FUTURE_WATCH_H_
