// Faults that Lockstep injects into a test's ranks.
//
//   World(3).Inject(Fault::Kill(2, BeforeCall("allreduce", 5)))
//   World(2).Inject(Fault::Delay(0, AtPoint("saved"), absl::Milliseconds(50)))
//   World(3).Inject(Fault::Kill(kEachRank, BeforeEachCall()))
//
// Each fault fires once. If a fault never fires, its test fails. The functions
// here only describe faults, so they neither block nor communicate.

#ifndef LOCKSTEP_FAULTS_FAULT_H_
#define LOCKSTEP_FAULTS_FAULT_H_

#include <climits>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"

namespace lockstep {

namespace internal::inline faults {

enum class MomentKind : uint8_t {
  kStart,
  kBeforeCall,
  kAfterCall,
  kAfterSync,
  kPoint
};

struct PlannedMoment {
  MomentKind place = MomentKind::kStart;
  // Counts from 1, among the events with `name`, or among all if that is empty.
  int64_t number = 1;
  std::string name;
  bool each = false;  // Whether the test runs once for each number.

  bool operator==(const PlannedMoment&) const = default;
};

}  // namespace internal::inline faults

// A moment in the life of a rank. Make one with the functions below.
class Moment {
 public:
  Moment() = default;
  bool operator==(const Moment&) const = default;

  // For Lockstep's own use.
  explicit Moment(internal::PlannedMoment plan) : plan_(std::move(plan)) {}
  const internal::PlannedMoment& internal_plan() const { return plan_; }

 private:
  internal::PlannedMoment plan_;
};

// The moment just before the rank's n-th call, when the backend has not yet
// seen the call. Calls are counted from 1, across all checked groups. If `op`
// is given, spelled as in reports, only calls of that operation are counted.
Moment BeforeCall(int64_t n);
Moment BeforeCall(std::string op, int64_t n = 1);

// The moment when the rank learns that its n-th call has succeeded, before
// wait() returns or the future completes.
Moment AfterCall(int64_t n);
Moment AfterCall(std::string op, int64_t n = 1);

// A fault with one of these moments makes its test run many times: first
// without the fault, and then once for each call of that run, until one run
// fails. With kEachRank as the fault's rank, the calls of all ranks are tried.
// A world can have one such fault.
Moment BeforeEachCall(std::string op = "");
Moment AfterEachCall(std::string op = "");
inline constexpr int kEachRank = INT_MIN;

// The n-th time that the rank passes a FaultPoint() of that name.
Moment AtPoint(std::string name, int64_t n = 1);

namespace internal::inline faults {

struct PlannedFault {
  enum Action : uint8_t {
    kKill,
    kFreeze,
    kDelay,
    kFailCall,
    kCorrupt,
    kRestart
  };
  static constexpr int64_t kForEver = INT64_MAX;

  bool Kills() const { return action == kKill || action == kRestart; }
  // Whether the rank's process takes no more part in the test afterwards.
  bool IsFinal() const {
    return Kills() || (action == kFreeze && nanoseconds == kForEver);
  }
  bool ActsOnACall() const { return action == kFailCall || action == kCorrupt; }

  Action action = kKill;
  int rank = 0;
  PlannedMoment moment;
  int64_t nanoseconds = 0;
  std::optional<int> phase;  // Without one, it may fire in any phase.

  // The supervisor sets these two for one run, or for one restarted rank.
  bool optional = false;  // Whether the run may pass though it never fires.
  bool has_fired = false;
};

// Returns a text such as `before call 2` or `at point "saved"`.
std::string MomentText(const PlannedMoment& moment);

// Returns a text such as "kill rank 1 before call 2".
std::string FaultText(const PlannedFault& fault);

// Whether `fault` can fire in that phase, if the phase has `size` ranks.
bool CanFireIn(int phase, int64_t size, const PlannedFault& fault);

// Returns why `fault` is invalid in a world whose phases have these sizes, or
// "" if it is valid.
std::string MistakeIn(const PlannedFault& fault,
                      const std::vector<int64_t>& sizes);

}  // namespace internal::inline faults

class [[nodiscard]] Fault {
 public:
  // Kills the rank with SIGKILL. Its death does not fail the test: the other
  // ranks continue, Sync() waits only for them, and they decide the verdict.
  static Fault Kill(int rank, const Moment& moment);

  // Kills the rank, and starts it afresh. The new process runs the set-up and
  // the body from their beginning, with Restarts() one higher. It has no
  // Group(), so it and the survivors must meet in NewGroup(), which waits for
  // it, as Sync() does. This fault is refused on a cluster.
  static Fault Restart(int rank, const Moment& moment);

  // Stops all the rank's threads with SIGSTOP. Its connections stay open. A
  // rank that is frozen forever is treated as killed, and is really killed once
  // the other ranks have finished.
  static Fault Freeze(int rank, const Moment& moment,
                      absl::Duration duration = absl::InfiniteDuration());

  // Delays only the thread that reaches the moment.
  static Fault Delay(int rank, const Moment& moment, absl::Duration duration);

  // The next two act on the call that a BeforeCall() names. With any other
  // moment, they act on the rank's first call after it.

  // The backend never sees the call, and its work fails with a
  // c10::DistBackendError. The rank may try again.
  static Fault FailCall(int rank, const Moment& moment);

  // Flips a high bit of one element of the call's output on this rank. The seed
  // selects the element. For a send, a reduce, or a call with no output on this
  // rank, the bit is flipped in the data that the rank sends.
  static Fault Corrupt(int rank, const Moment& moment);

  // In a world with Then(), a fault fires in the first phase in which its
  // moment comes. This returns one that can fire only in `phase`.
  Fault InPhase(int phase) const;

  // For Lockstep's own use.
  const internal::PlannedFault& internal_plan() const { return plan_; }

 private:
  Fault(internal::PlannedFault::Action action, int rank, const Moment& moment,
        absl::Duration duration = absl::ZeroDuration());

  internal::PlannedFault plan_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_FAULTS_FAULT_H_
