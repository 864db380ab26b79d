// Holds back the verdict of a rank that is done with its test until the futures
// of its calls have completed and their callbacks have run.

#ifndef LOCKSTEP_HARNESS_FUTURE_WATCH_H_
#define LOCKSTEP_HARNESS_FUTURE_WATCH_H_

#include <map>

#include "absl/time/time.h"
#include "lockstep/harness/crew.h"
#include "lockstep/harness/record.h"

namespace lockstep::internal {

class FutureWatch {
 public:
  FutureWatch(Crew& crew, TestRecord& record) : crew_(crew), record_(record) {}

  // For a kAwaitFutures that has just been applied to the record. The rank
  // waits on `reply`.
  void Begin(int rank, Answerer reply);

  // Lets go on the ranks that may. Returns the Uptime() at which to call it
  // again.
  absl::Duration Advance();

 private:
  Crew& crew_;
  TestRecord& record_;
  std::map<int, Answerer> waiting_;  // By rank.
  absl::Duration last_arrival_;
  absl::Duration next_look_;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_FUTURE_WATCH_H_
