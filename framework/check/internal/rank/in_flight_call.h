// Tracks a call and its buffers, from when the call is made until the program
// learns that it has completed.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_IN_FLIGHT_CALL_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_IN_FLIGHT_CALL_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "lockstep/check/internal/common/call.h"
#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/check/internal/rank/region.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline check {

// The memory of one tensor that a call reads or writes.
struct Buffer {
  Region region;
  bool written = false;  // Whether the call writes to it.
  // A copy with the same layout, which must stay valid until the call has
  // ended. If it is null, the backend works on the buffer itself. The region's
  // bytes are then never accessed here, so they may be on a GPU.
  char* shadow = nullptr;
  bool on_cpu = true;
  // Whether the owner has freed or replaced the memory since the call.
  std::function<bool()> moved;
  // The address at which an input and an output of the call may coincide, as
  // in an in-place gather.
  const char* own_part = nullptr;
};

// Finds buffer races and unwaited work for one call.
//
// On the CPU the backend works on shadow copies of the buffers. The caller's
// outputs keep their old values until the call ends, as they could on a slow
// backend, and a checksum reveals a write through a raw pointer. All buffers in
// flight are in a per-process index, in which the arguments of LibTorch's
// operators are looked up. A call is "observed" once the program waits for it
// or takes its future. A call that never is observed is `unwaited-work`.
//
// This class is thread-safe.
class InFlightCall : public std::enable_shared_from_this<InFlightCall> {
 public:
  // Says whether the calling thread is sure to race with the call if it now
  // uses a buffer that has no shadow.
  using RaceTest = std::function<bool()>;

  // Posts an annotated call and fills the shadows. Throws RefusedCall for a
  // mismatch, and if a buffer overlaps another while a call writes to either.
  static std::shared_ptr<InFlightCall> Start(Recorder& recorder, Call call,
                                             std::vector<Buffer> buffers = {},
                                             RaceTest races = nullptr);

  // This is public only for std::make_shared(). Use Start().
  InFlightCall(Recorder& recorder, Call call, std::vector<Buffer> buffers,
               RaceTest races);
  InFlightCall(const InFlightCall&) = delete;
  ~InFlightCall();

  Recorder& recorder() const { return recorder_; }
  const Call& call() const { return call_; }
  absl::Duration start_time() const { return start_time_; }  // An Uptime().
  bool ended() const { return ended_; }
  bool dropped() const { return dropped_; }
  bool Allowed(Kind kind) const;

  // Notes that the call's group stands for both a lazy and an eager one, so
  // that findings say if they hold only for the lazy one.
  void NoteBothModes() { in_both_modes_ = true; }

  // Observe() notes that the caller has begun to wait for the call, or has
  // aborted it. ObserveByFuture() notes that the caller has taken its future.
  void Observe();
  void ObserveByFuture();
  bool observed() const;

  // Ends a call that has succeeded. Reports any write to its buffers while it
  // was in flight, and copies the outputs from the shadows. Only the first call
  // of Complete() or Fail() has an effect, and only that one returns true.
  bool Complete();
  // Copies the outputs of a call that has succeeded, for a later call on its
  // NCCL stream. The program still must not use them, so the call stays in
  // flight.
  void DeliverEarly();
  bool IsDeliveredFor(const Call& later) const {
    return delivered_ && later.group == call_.group &&
           later.stream == call_.stream;
  }
  // Ends a call that has failed or was given up. Its outputs keep their old
  // values.
  bool Fail();

  // Notes that the caller destroyed the work without observing it. This is
  // reported as `unwaited-work` at once, unless a later call `may_complete_it`,
  // as a barrier does on Gloo, or any later call of its stream on NCCL. In that
  // case it is reported only if the buffers are used or the test ends before
  // that.
  void Drop(bool may_complete_it);
  // Stops watching the call, because the caller has a good reason not to wait
  // for it.
  void Abandon();

  struct Conflict {
    std::shared_ptr<InFlightCall> in_flight;
    const Buffer* buffer;  // One of that call's buffers.
  };
  // Returns the buffers in flight that a use of `region` on this thread would
  // race with.
  static std::vector<Conflict> ConflictsWith(const Region& region, bool writes);
  // Reports such a race: the calling thread passed `argument` to the operator
  // `name`.
  void ReportUse(std::string_view name, std::string_view argument, bool writes);

  // Abandons the `affected` calls that have a future. Call it when the program
  // has learned that a peer has died or does not respond. The program may then
  // drop any future, and we cannot see that happen.
  static void AbandonFutures(absl::FunctionRef<bool(const Call&)> affected);

  // Reports all work that was never observed. Call it at the end of a rank's
  // test.
  static void ReportUnobserved();

 private:
  // Refuses the call if its buffers overlap each other or those of a call in
  // flight, and one of the two is written.
  void RequireNoOverlap();
  // Whether a use of one of its buffers by the calling thread is sure to race.
  bool RacesWithUseOf(const Buffer& buffer) const;
  // Returns the finding if the call's buffers overlap each other.
  std::optional<Finding> FindOwnOverlap() const;
  bool End(bool succeeded);
  // Copies the shadows to the outputs. Returns whether the program changed a
  // buffer while the call was in flight.
  bool CopyOutputsBack();
  bool HasChanged(size_t buffer) const;
  void ReportWrite();
  // `use` describes the use of a buffer that revealed the mistake, if there was
  // one.
  void ReportUnwaited(std::vector<Row> use, bool only_if_lazy = false);
  void ReportOnce(const Finding& finding);
  // Whether the call would have ended by now if its group were eager.
  bool HasEndedIfEager() const;
  Row RowInFlight() const;

  Recorder& recorder_;
  Call call_;
  const std::vector<Buffer> buffers_;
  const RaceTest races_;
  const absl::Duration start_time_;
  std::vector<uint64_t> checksums_;

  std::mutex mutex_;  // Held while the buffers are read or written here.
  std::atomic<bool> ended_ = false;
  std::atomic<bool> dropped_ = false;
  std::atomic<bool> delivered_ = false;
  std::atomic<bool> watched_ = true;
  std::atomic<bool> had_allowed_write_ = false;
  std::atomic<bool> in_both_modes_ = false;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_IN_FLIGHT_CALL_H_
