// Decides when ranks may go on and when they are stopped. These are pure
// functions of the TestRecord, and TestRun carries out what they return.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_POLICY_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_POLICY_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"
#include "lockstep/internal/monitor/supervisor/child_monitor.h"

namespace lockstep::internal::inline verdict {

// Each rank that fails or finishes during the kGracePeriod starts it again, but
// only up to this long after the first rank was lost.
inline constexpr absl::Duration kLongestGrace = absl::Milliseconds(600);

struct Release {
  std::vector<int> ranks;
  std::string mistake;  // An error for each rank to throw, or empty.
};

// Returns a set of ranks that may leave their barrier, or nothing if there is
// none.
std::optional<Release> PassBarrier(const TestRecord& record);

// Returns whether prestarted ranks have failed before the start barrier in a
// way that the case before may have caused, as by killing them or by using up
// the ports. A crash or a hang of theirs is the case's own failure.
bool WereDisturbedWhileWaiting(const TestRecord& record);

// Returns whether every rank has finished or is absent.
bool AllFinished(const TestRecord& record);

// Returns the ranks that may stop waiting for their futures, because their
// callbacks have run, never will, or cannot matter any more.
std::vector<int> DoneWithFutures(const TestRecord& record,
                                 const CallTableSnapshot& calls,
                                 absl::Duration now);

// Returns whether any rank has failed or died so far.
bool AnyFailed(const TestRecord& record);

// Returns whether the ranks can be kept for another case: all wait to hear it,
// all have passed or all have skipped, and their groups are in order.
bool FitForAnotherCase(const TestRecord& record);

// For ranks that are not FitForAnotherCase(), returns whether they never will
// be, so that those at kCaseFinished are to tear down.
bool MustTearDown(const TestRecord& record, absl::Duration now);

// Returns when to stop the ranks because the test can no longer pass, and they
// may be waiting for a rank that will never come. Returns infinity if there is
// no such reason.
absl::Duration GiveUpTime(const TestRecord& record);

// Returns whether the rank is gone or soon will be, which ends its peers'
// waits.
bool IsLeaving(const RankRecord& rank, const TestRecord& record);

// Returns whether to stop the test now, given that the waits of the `stuck`
// ranks can never end. It may be too early: after a failure or a skip, other
// ranks may still report their own, and after an expected death, a survivor
// that exits may end the others' waits.
bool StopsForDeadlock(const TestRecord& record, const std::vector<int>& stuck);

// Returns when `rank` may exit although others have not finished, or infinity.
// A rank that skipped may. Its peers are not stopped, because they may yet skip
// or fail themselves, but its exit frees those that wait for it on a
// connection. A survivor of an expected death may too, because on Gloo some
// ranks learn of a death only when their neighbours exit.
absl::Duration EarlyExitTime(const RankRecord& rank, const TestRecord& record);

// Returns when to give up a rank that lives on without its channel, and so
// cannot deliver a verdict.
absl::Duration LostLinkTime(const RankRecord& rank);

// Returns the time that processes get to start and connect, and again to exit,
// however short the test's timeout is.
absl::Duration ProcessAllowance(int world_size, Backend backend, bool spawn);

// Returns the latest deadline for a test that starts `now`, in a program that
// Bazel kills at `kill_time`. It leaves time for the report and for the later
// tests.
absl::Duration LatestDeadline(absl::Duration now, absl::Duration kill_time);

}  // namespace lockstep::internal::inline verdict

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_VERDICT_POLICY_H_
