// When ranks go on and when they are stopped, as pure functions.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_POLICY_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_POLICY_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"
#include "lockstep/internal/monitor/child_monitor.h"

namespace lockstep::internal::inline verdict {

// Each rank that fails or finishes during the kGracePeriod starts it again, but
// only up to this long after the first rank was lost.
inline constexpr absl::Duration kLongestGrace = absl::Milliseconds(600);

struct Release {
  std::vector<int> ranks;
  std::string mistake;  // What each is to be told. Empty if there is none.
};

// Some ranks that may leave their barrier, or nothing while all must stay.
std::optional<Release> PassBarrier(const TestRecord& record);

// Absent ranks aside.
bool AllFinished(const TestRecord& record);

// Of the ranks that await their futures, those that are to go on to their
// verdicts: their callbacks have run, or never will, or cannot matter.
std::vector<int> DoneWithFutures(const TestRecord& record,
                                 const CallTableSnapshot& calls,
                                 absl::Duration now);

// Whether any rank has failed or died so far.
bool AnyFailed(const TestRecord& record);

// Returns whether the ranks can be kept for another case: all wait to hear it,
// all have passed or all have skipped, and their groups are in order.
bool FitForAnotherCase(const TestRecord& record);

// For ranks that are not FitForAnotherCase(), returns whether they never will
// be, so that those at kCaseFinished are to tear down.
bool MustTearDown(const TestRecord& record, absl::Duration now);

// When to stop the ranks because the test cannot pass any more and they may be
// waiting in vain. Infinite if there is no such reason.
absl::Duration GiveUpTime(const TestRecord& record);

// Whether the rank is gone or soon will be, which ends its peers' waits.
bool IsLeaving(const RankRecord& rank, const TestRecord& record);

// Whether to stop now, as the waits of the `stuck` ranks can never end. After a
// failure or a skip, the other ranks may still have theirs to report. After an
// expected death, any survivor that leaves may end the others' waits.
bool StopsForDeadlock(const TestRecord& record, const std::vector<int>& stuck);

// When `rank` may exit although others have not finished. One that skipped
// may: its peers are not stopped, as they may yet skip or fail themselves, but
// those that wait for it on a connection are freed. So may a survivor, as on
// Gloo some ranks learn of a death only when their neighbours leave.
absl::Duration EarlyExitTime(const RankRecord& rank, const TestRecord& record);

// When a rank that lives on without its channel is given up, as no verdict can
// come from it.
absl::Duration LostLinkTime(const RankRecord& rank);

// The time that processes get to start and connect, and again to exit, however
// short the test's timeout.
absl::Duration ProcessAllowance(int world_size, Backend backend, bool spawn);

// The latest deadline for a test that starts `now`, in a program that Bazel
// kills at `kill_time`. Leaves time for the report and for the tests after it.
absl::Duration LatestDeadline(absl::Duration now, absl::Duration kill_time);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_POLICY_H_
