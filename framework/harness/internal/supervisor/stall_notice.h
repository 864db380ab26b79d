// Tells the user early of a wait that may be a deadlock.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_STALL_NOTICE_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_STALL_NOTICE_H_

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/harness/internal/supervisor/processes/rank_processes.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline supervisor {

// Times each wait by itself, as a heartbeat may go on making calls beside it. A
// main thread that is blocked outside the known waits counts as one more.
class StallWatch {
 public:
  // `waits` are the WaitRows() of `calls`. Once one of them has lasted for 5 s,
  // this returns a text with the waits, and with the threads that could still
  // end them. Finding their lines can take a second. At all other looks it
  // returns "", and also after a few such texts.
  std::string Look(std::vector<Row> waits, const CallTableSnapshot& calls,
                   const TestRecord& record, RankProcesses& processes);

 private:
  static constexpr absl::Duration kSampleInterval = absl::Milliseconds(500);

  void SampleMainThreads(const TestRecord& record, RankProcesses& processes);

  // For each rank whose main thread is parked, how often it has gone to sleep.
  std::map<int, int64_t> blocked_;
  absl::Duration next_sample_ = Uptime() + kSampleInterval;
  // The Uptime() at which to report each wait, by its rank and its call's
  // serial. Barriers count from -1 down, and the blocks of main threads from
  // the lowest number up.
  std::map<std::pair<int, int64_t>, absl::Duration> due_;
  int notices_ = 0;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_STALL_NOTICE_H_
