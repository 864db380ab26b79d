// A call and its buffers, from when it is made until the program learns of its
// completion.
//
// On the CPU the backend works on shadow copies. The caller's outputs keep
// their old values until the call ends, as they could on a slow backend, and a
// checksum shows a write through a raw pointer. All buffers in flight are in an
// index, in which the operators of LibTorch look up their arguments.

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

namespace lockstep::internal::inline check {

struct Buffer {
  Region region;
  bool written = false;  // By the call.
  // Memory of the same layout, which must stay until the flight has ended. If
  // it is null, the backend works on the buffer itself and the region's bytes
  // are never touched here, so they may be a GPU's.
  char* shadow = nullptr;
  bool on_cpu = true;
  // Whether the owner has freed or replaced the memory since the call.
  std::function<bool()> moved;
  // The address at which an input and an output of the call may coincide, as
  // in an in-place gather.
  const char* own_part = nullptr;
};

// Thread-safe.
class InFlightCall : public std::enable_shared_from_this<InFlightCall> {
 public:
  // Says whether the calling thread is sure to race with the call if it now
  // uses a buffer that has no shadow.
  using RaceTest = std::function<bool()>;

  // Posts a stamped call and fills the shadows. Throws RefusedCall for a
  // mismatch, and for buffers that overlap where a call writes either.
  static std::shared_ptr<InFlightCall> Start(Recorder& recorder, Call call,
                                             std::vector<Buffer> buffers = {},
                                             RaceTest races = nullptr);

  // Only for Start().
  InFlightCall(Recorder& recorder, Call call, std::vector<Buffer> buffers,
               RaceTest races);
  InFlightCall(const InFlightCall&) = delete;
  ~InFlightCall();

  Recorder& recorder() const { return recorder_; }
  const Call& call() const { return call_; }
  absl::Duration start_time() const { return start_time_; }  // An Uptime().
  bool ended() const { return ended_; }
  bool Allowed(Kind kind) const;

  // The caller has begun to wait for it or aborted it, or has taken its future.
  void Observe();
  void ObserveByFuture();
  bool observed() const;

  // The backend is done. Reports a write in flight, and hands over the outputs.
  // Of Complete() and Fail(), only the first call has any effect, and each
  // returns whether it was the first.
  bool Complete();
  // The call has failed or was given up. Its outputs keep their old values.
  bool Fail();

  // The caller has let go of the work without having observed it. That is
  // `unwaited-work` at once, unless a later call `may_complete_it`. Then it is
  // so only if the buffers are used first, or the test ends.
  void Drop(bool may_complete_it);
  // The caller has let go of the work, and has a good reason not to wait.
  void Abandon();

  struct Conflict {
    std::shared_ptr<InFlightCall> flight;
    const Buffer* buffer;  // One of that flight's.
  };
  // The buffers in flight with which a use of `region` on this thread races.
  static std::vector<Conflict> ConflictsWith(const Region& region, bool writes);
  // Reports such a use by the calling thread, in which the operator `name` was
  // given `argument`.
  void ReportUse(std::string_view name, std::string_view argument, bool writes);

  // The program has learnt that a peer is gone or silent. It may have let go of
  // any future since, which cannot be seen. Abandons the `affected` calls that
  // have one.
  static void AbandonFutures(absl::FunctionRef<bool(const Call&)> affected);

  // At the end of a rank's test: reports all work that nobody has observed.
  static void ReportUnobserved();

 private:
  void RequireApart();
  // Whether a use of one of its buffers by the calling thread is sure to race.
  bool RacesWithUseOf(const Buffer& buffer) const;
  // Returns the problem if the call's buffers overlap each other.
  std::optional<Problem> FindOwnOverlap() const;
  bool End(bool succeeded);
  // Returns whether the program has changed a buffer.
  bool HandOverOutputs();
  bool HasChanged(size_t buffer) const;
  void ReportWrite();
  // `use` is what shows that the work was needed, if there is any.
  void ReportUnwaited(std::vector<Row> use);
  void ReportOnce(const Problem& problem);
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
  std::atomic<bool> watched_ = true;
  std::atomic<bool> had_allowed_write_ = false;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_IN_FLIGHT_CALL_H_
