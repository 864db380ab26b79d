// Finds out whether the threads of a rank make their calls in no fixed order.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_CALL_TURN_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_CALL_TURN_H_

#include <vector>

#include "lockstep/check/internal/common/call.h"
#include "lockstep/check/internal/common/recorder.h"

namespace lockstep::internal::inline check {

// The checker cannot see how threads order each other, so it makes an
// experiment. It holds a call back while another thread of the program is
// running or in a sleep. If that thread comes to a call too, nothing orders the
// two calls, and either could have been the first.
//
// Such calls then take turns in the order that is worst on NCCL. Receives go
// before sends. Calls that are paired by their order go in one order of threads
// on this rank, and in the opposite order on its peers. A hold changes only the
// timing, so a program that fails by it can also fail without it.
class CallTurn {
 public:
  // Blocks until it is the turn of `call`, which must be annotated but not yet
  // posted. `member` is this rank's index in the call's group.
  CallTurn(Recorder& recorder, const Call& call, int member);
  CallTurn(const CallTurn&) = delete;
  // Lets the next thread go on.
  ~CallTurn();

  // The threads that were ready to make a call, and now make it after this one.
  const std::vector<int>& rivals() const { return rivals_; }

  // Resets the limits on holds, for the next test on a reused rank.
  static void Renew();

 private:
  std::vector<int> rivals_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_CALL_TURN_H_
