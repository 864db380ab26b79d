// Finds stuck ranks by repeatedly sampling the call table and the ranks'
// threads.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_STUCK_WATCH_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_STUCK_WATCH_H_

#include <cstdint>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "lockstep/check/internal/supervisor/deadlock.h"
#include "lockstep/check/internal/supervisor/thread_watch.h"

namespace lockstep::internal::inline check {

// What the watching process knows about a rank, apart from the call table.
struct WatchedRank {
  // If `may_act` is set here, the rank counts as able to act whatever its
  // threads are doing. `quiet` is ignored.
  RankState state = {.may_act = false};
  // Counters that change whenever the rank makes progress that the call table
  // does not show.
  std::vector<int64_t> progress;
  // The rank's threads that are in waits which the call table does not show.
  std::set<int> waiting;
  bool has_outside_events = false;  // See KnownThreads.
};

// The supervisor, or a launcher, calls Look() periodically. Each look compares
// a rank's progress with the previous look. While a rank makes none, a
// ThreadWatch decides whether one of its threads could still act. StuckRanks()
// then draws the conclusion.
class StuckWatch {
 public:
  // Returns how long to pause after a look that took `last_look`.
  static absl::Duration PauseAfter(absl::Duration last_look);

  // Returns the ranks whose waits can certainly never end. A rank is included
  // only if it made no progress across two earlier looks.
  std::vector<int> Look(
      const CallTableSnapshot& calls, std::vector<WatchedRank> ranks,
      absl::FunctionRef<std::vector<ThreadInfo>(int rank)> threads_of);

 private:
  struct Rank {
    std::vector<int64_t> progress;
    int looks = 0;  // Since its last progress.
    ThreadWatch threads;
  };

  std::vector<Rank> ranks_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_STUCK_WATCH_H_
