// Who waits for whom, and whether that can still end, as pure functions.

#ifndef LOCKSTEP_CHECK_DEADLOCK_H_
#define LOCKSTEP_CHECK_DEADLOCK_H_

#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/problem.h"
#include "lockstep/check/records.h"

namespace lockstep::internal {

// Every backend has a timeout. One as short as this is meant to fire, so a wait
// that it will end is no deadlock.
inline constexpr absl::Duration kLongestOwnTimeout = absl::Seconds(5);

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
std::vector<int> StuckRanks(const Records& records,
                            const std::vector<RankState>& ranks);

// The ranks with a future that will complete whatever the others do from now
// on, or whose callbacks are running.
std::set<int> RanksWithCallbacksToRun(const Records& records,
                                      const std::vector<RankState>& ranks);

// A row for each wait, sure to last or not, and for each finished rank that
// somebody waits for.
std::vector<Row> WaitRows(const Records& records,
                          const std::vector<RankState>& ranks);

Problem DescribeDeadlock(const Records& records,
                         const std::vector<RankState>& ranks,
                         const std::vector<int>& stuck);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_CHECK_DEADLOCK_H_
