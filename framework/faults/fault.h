// Faults that Lockstep injects into a test's ranks.
//
//   World(3).Inject(Fault::Kill(2, BeforeCall("allreduce", 5)))
//   World(2).Inject(Fault::Delay(0, AtPoint("saved"), absl::Milliseconds(50)))
//
// A fault fires once. One that never fires fails its test.

#ifndef LOCKSTEP_FAULTS_FAULT_H_
#define LOCKSTEP_FAULTS_FAULT_H_

#include <cstdint>
#include <string>
#include <utility>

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

}  // namespace internal::inline faults

// A moment in the life of a rank. Make one with the functions below; the fields
// are for Lockstep's own use.
struct Moment {
  internal::MomentKind place = internal::MomentKind::kStart;
  // From 1, among those with the name, or among all if there is none.
  int64_t number = 1;
  std::string name;

  bool operator==(const Moment&) const = default;
};

// Just before the rank's n-th call, which the backend has then not seen. Calls
// count from 1, over all groups that have the checker. With an `op`, as reports
// name it, only such calls count.
Moment BeforeCall(int64_t n);
Moment BeforeCall(std::string op, int64_t n = 1);

// As the rank learns that the call has succeeded, before its wait() returns or
// its future completes.
Moment AfterCall(int64_t n);
Moment AfterCall(std::string op, int64_t n = 1);

// The n-th time that the rank passes a FaultPoint() of that name.
Moment AtPoint(std::string name, int64_t n = 1);

namespace internal::inline faults {

struct PlannedFault {
  enum Action : uint8_t { kKill, kFreeze, kDelay, kFailCall, kCorrupt };
  static constexpr int64_t kForEver = INT64_MAX;

  // Whether the rank takes no more part in the test afterwards.
  bool IsFinal() const {
    return action == kKill || (action == kFreeze && nanoseconds == kForEver);
  }
  bool ActsOnACall() const { return action == kFailCall || action == kCorrupt; }

  Action action = kKill;
  int rank = 0;
  Moment moment;
  int64_t nanoseconds = 0;
};

// "before call 2", "at point "saved"".
std::string MomentText(const Moment& moment);

// "kill rank 1 before call 2"
std::string FaultText(const PlannedFault& fault);

// What is wrong with the fault in a world of that size, or an empty text.
std::string MistakeIn(const PlannedFault& fault, int64_t world_size);

}  // namespace internal::inline faults

class [[nodiscard]] Fault {
 public:
  // Ends the rank by SIGKILL. Its death is expected: the other ranks go on,
  // Sync() waits only for them, and the verdict is theirs.
  static Fault Kill(int rank, Moment moment);

  // Stops all the rank's threads by SIGSTOP. Its connections stay open. Frozen
  // for ever, it counts as killed, and is when the others are done.
  static Fault Freeze(int rank, Moment moment,
                      absl::Duration duration = absl::InfiniteDuration());

  // Holds up the one thread that gets there.
  static Fault Delay(int rank, Moment moment, absl::Duration duration);

  // The next two act on the call that a BeforeCall() names, and otherwise on
  // the rank's first call after the moment.

  // The backend never sees the call, and its work fails with a
  // c10::DistBackendError. The rank may try again.
  static Fault FailCall(int rank, Moment moment);

  // Flips a high bit of one element, which the seed picks, in what the call
  // gives this rank. In a send, a reduce, or a call that gives it nothing, the
  // bit is flipped in what the rank sends.
  static Fault Corrupt(int rank, Moment moment);

  // For Lockstep's own use.
  const internal::PlannedFault& internal_plan() const { return plan_; }

 private:
  Fault(internal::PlannedFault::Action action, int rank, Moment moment,
        absl::Duration duration = absl::ZeroDuration());

  internal::PlannedFault plan_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_FAULTS_FAULT_H_
