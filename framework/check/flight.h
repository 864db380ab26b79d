// A call and its buffers, from when it is made until its completion is
// observed.
//
// The backend works on shadow copies. Meanwhile the caller's outputs hold a
// filler, so an early read is wrong on every run, and a checksum shows any
// write.

#ifndef LOCKSTEP_CHECK_FLIGHT_H_
#define LOCKSTEP_CHECK_FLIGHT_H_

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "lockstep/check/call.h"
#include "lockstep/check/recorder.h"
#include "lockstep/check/region.h"

namespace lockstep::internal {

struct Buffer {
  enum class Change { kNone, kWritten, kMoved };

  Region region;
  bool written = false;  // By the call.
  bool takes_filler = true;
  // Memory of the same layout, which must outlive the flight.
  char* shadow = nullptr;
  // What the owner knows to have happened to it since the call. May be null.
  std::function<Change()> change;
  // The address at which an input and an output of the call may coincide, as
  // in an in-place gather.
  const char* own_part = nullptr;
};

// Thread-safe.
class Flight {
 public:
  // Posts a stamped call and fills the shadows. Throws RefusedCall for a
  // mismatch, and for buffers that overlap where a call writes either.
  Flight(Recorder& recorder, Call call, std::vector<Buffer> buffers);
  Flight(const Flight&) = delete;
  ~Flight();

  Recorder& recorder() const { return recorder_; }
  const Call& call() const { return call_; }

  // The caller has waited for it, taken its future, or aborted it.
  void Observe();

  // The backend is done. Reports a write in flight, and hands over the outputs.
  // Of the next three, only the first call has any effect, and this returns
  // whether it was the first.
  bool Land();
  // The same where the call failed or was given up.
  void Fail();
  // The caller has let go of the work. Returns true if that was a mistake.
  bool Drop();

  bool ended() const;
  bool Allowed(Kind kind) const;

  // At the end of a rank's test: reports all work that nobody has observed.
  static void ReportUnobserved();

 private:
  void RequireApart() const;
  void FillShadows();
  void Start();
  // Returns false if it had ended before.
  bool End(bool check);
  void Report(Kind kind, const std::string& sentence,
              const std::string& note) const;

  Recorder& recorder_;
  Call call_;
  std::vector<Buffer> buffers_;
  std::vector<uint64_t> checksums_;

  mutable std::mutex mutex_;
  bool ended_ = false;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_CHECK_FLIGHT_H_
