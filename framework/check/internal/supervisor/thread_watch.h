// Decides from repeated samples of a rank's threads whether any of them can
// still do something.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_THREAD_WATCH_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_THREAD_WATCH_H_

#include <map>
#include <set>
#include <vector>

#include "lockstep/check/internal/common/table_entries.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::internal::inline check {

struct KnownThreads {
  std::map<int, ThreadRole> roles;
  // Threads in a wait that the checker or the harness knows of.
  std::set<int> waiting;
  std::vector<AddressRange> futures;  // The incomplete futures of calls.
  // How many of Gloo's workers may be in checked collectives that cannot end.
  int stuck_workers = 0;
  // Whether something that the checker cannot see may end any wait of the rank,
  // such as its GPU, or a peer that is going to kill it.
  bool has_outside_events = false;
};

// Replace the watch with a new one whenever the rank has made progress.
class ThreadWatch {
 public:
  // A rank is quiet after this many consecutive looks in which it did no work.
  static constexpr int kQuietLooks = 8;

  // `threads` is empty if they could not be listed.
  void Look(const std::vector<ThreadInfo>& threads, const KnownThreads& known);

  // Two idle looks are needed, because one can miss a thread that another
  // thread starts just before it exits.
  bool may_act() const {
    return idle_looks_ < 2 || (may_join_a_backend_ && !quiet());
  }
  bool quiet() const { return quiet_looks_ >= kQuietLooks; }

 private:
  struct Seen {
    ThreadInfo info;
    int awake_looks = 0;  // Counts consecutive looks.
  };

  std::map<int, Seen> seen_;
  // A parked thread may be joining one of a backend, whose state is not looked
  // at.
  bool may_join_a_backend_ = false;
  int idle_looks_ = 0;
  int quiet_looks_ = 0;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_THREAD_WATCH_H_
