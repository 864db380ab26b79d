// Who waits for whom, and whether that can still end, as pure functions.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_DEADLOCK_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_DEADLOCK_H_

#include <set>
#include <string>
#include <vector>

#include "lockstep/check/internal/common/problem.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline check {

// What the records do not say about a rank.
struct RankState {
  // Whether it has a thread that is in no known wait, or is about to exit.
  bool may_act = true;
  // Whether none of its threads has done anything for a while.
  bool quiet = false;
  bool finished = false;  // Or is out of the test in another way.
  bool absent = false;    // Dead or frozen for ever, as the test planned.
  std::string fate = "had finished";

  // The barrier of the harness at which it waits, if any, and for whom.
  std::string barrier;
  std::vector<int> barrier_ranks;  // Empty for all.
  std::string barrier_stack;
};

// The ranks whose waits can surely never end, ascending.
std::vector<int> StuckRanks(const CallTableSnapshot& records,
                            const std::vector<RankState>& ranks);

// The ranks with a future that will complete whatever the others do from now
// on, or whose callbacks are running.
std::set<int> RanksWithCallbacksToRun(const CallTableSnapshot& records,
                                      const std::vector<RankState>& ranks);

// A row for each wait, sure to last or not, and for each finished rank that
// somebody waits for.
std::vector<Row> WaitRows(const CallTableSnapshot& records,
                          const std::vector<RankState>& ranks);

Problem DescribeDeadlock(const CallTableSnapshot& records,
                         const std::vector<RankState>& ranks,
                         const std::vector<int>& stuck);

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_DEADLOCK_H_
