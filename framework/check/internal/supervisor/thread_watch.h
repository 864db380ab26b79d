// Tells from repeated looks at a rank's threads whether one of them may yet do
// something.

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
  std::set<int> waiting;  // In a wait that the checker or the harness knows.
  std::vector<AddressRange> futures;  // Those of calls, still to complete.
  // How many of Gloo's workers may be in checked collectives that cannot end.
  int stuck_workers = 0;
};

// Start a new one whenever the rank has made progress.
class ThreadWatch {
 public:
  // So many looks in a row without any work make a rank quiet.
  static constexpr int kQuietLooks = 8;

  // `threads` is empty if they could not be listed.
  void Look(const std::vector<ThreadInfo>& threads, const KnownThreads& known);

  // One look can miss a thread that another starts just as it ends.
  bool may_act() const { return idle_looks_ < 2; }
  bool quiet() const { return quiet_looks_ >= kQuietLooks; }

 private:
  struct Seen {
    ThreadInfo info;
    int awake_looks = 0;  // In a row.
  };

  std::map<int, Seen> seen_;
  int idle_looks_ = 0;
  int quiet_looks_ = 0;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_THREAD_WATCH_H_
