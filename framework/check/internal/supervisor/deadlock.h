// Works out which ranks wait for which, and whether those waits can still end.
// These are pure functions of a snapshot of the call table.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_DEADLOCK_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_DEADLOCK_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/table_entries.h"

namespace lockstep::internal::inline check {

// The facts about a rank that are not in the call table.
struct RankState {
  // Whether the rank has a thread that is not in a known wait, or is about to
  // exit.
  bool may_act = true;
  // Whether none of its threads has done anything for a while.
  bool quiet = false;
  // Whether it has finished the test, or left it in another way.
  bool finished = false;
  bool absent = false;  // Whether the test has killed it or frozen it for good.
  // What a report says about the rank if it is `finished`.
  std::string status_text = "had finished";

  // The harness barrier at which the rank waits, if any, and the ranks that
  // take part in it.
  std::string barrier;
  std::vector<int> barrier_ranks;  // Empty if all ranks take part.
  int barrier_thread = 0;
  // The raw stack of each thread, once the rank has been asked for them.
  std::map<int, std::string> stacks;
};

// Returns false for a thread that only serves a backend or an operator.
bool MayRunTheProgram(const CallTableSnapshot& snapshot, int rank, int thread);

// Returns the ranks whose waits can certainly never end, in ascending order. It
// starts from the ranks that may act, and repeatedly adds each rank whose wait
// they could end. The unfinished ranks that remain are stuck.
std::vector<int> StuckRanks(const CallTableSnapshot& snapshot,
                            const std::vector<RankState>& ranks);

// Returns the ranks that are running callbacks, or have a future that will
// complete whatever the other ranks do.
std::set<int> RanksWithCallbacksToRun(const CallTableSnapshot& snapshot,
                                      const std::vector<RankState>& ranks);

// Returns a row for each wait, whether or not it is stuck, and for each
// finished rank that another is waiting for.
std::vector<Row> WaitRows(const CallTableSnapshot& snapshot,
                          const std::vector<RankState>& ranks);

// Returns the row of a thread that is blocked outside the known waits.
Row RowOfBlockedThread(int rank, const std::string& raw_stack);

Finding DescribeDeadlock(const CallTableSnapshot& snapshot,
                         const std::vector<RankState>& ranks,
                         const std::vector<int>& stuck);

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_DEADLOCK_H_
