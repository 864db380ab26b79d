// Tells from repeated looks at the board, and at the threads of the ranks,
// which ranks wait in vain.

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

// What the process that watches a rank knows of it, beside the board.
struct WatchedRank {
  // Here `may_act` says that it may, whatever its threads do. `quiet` is
  // unused.
  RankState state = {.may_act = false};
  // Changes with each step of the rank that the board does not show.
  std::vector<int64_t> progress;
  // Its threads that are in waits which the board does not show.
  std::set<int> waiting;
};

class StuckWatch {
 public:
  // How long to rest after a look that took `last_look`.
  static absl::Duration RestAfter(absl::Duration last_look);

  // Returns the ranks whose waits can surely never end. A rank counts only if
  // it stood still around two earlier looks.
  std::vector<int> Look(
      const CallTableSnapshot& calls, std::vector<WatchedRank> ranks,
      absl::FunctionRef<std::vector<ThreadInfo>(int rank)> threads_of);

 private:
  struct Rank {
    std::vector<int64_t> progress;
    ThreadWatch threads;
  };

  std::vector<Rank> ranks_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_STUCK_WATCH_H_
