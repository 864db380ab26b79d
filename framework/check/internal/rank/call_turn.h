// Makes the threads of a rank take turns at their calls on NCCL, and finds out
// whether the program leaves their order open.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_CALL_TURN_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_CALL_TURN_H_

#include <optional>
#include <vector>

#include "lockstep/check/internal/common/call.h"
#include "lockstep/check/internal/common/recorder.h"

namespace lockstep::internal::inline check {

// One thread at a time posts a call and has it queued, so the checker and the
// backend see the same order.
//
// The checker cannot see how threads order each other, so it makes an
// experiment. It holds a call back while another thread of the program is
// running, or soon to wake by itself. If that thread comes to a call too,
// nothing orders the two calls, and either could have been the first. They are
// "rivals".
//
// Rivals take turns in the order that is worst on NCCL. Receives go
// before sends. Calls that are paired by their order go in one order
// on this rank, and in the opposite order on its peers. A hold changes only the
// timing, so a program that fails by it can also fail without it.
class CallTurn {
 public:
  // Blocks until it is the turn of `call`, which must be annotated but not yet
  // posted. `member` is this rank's index in the call's group. Only a call that
  // `may_have_rivals` is held, or is the rival of others.
  CallTurn(Recorder& recorder, const Call& call, int member,
           bool may_have_rivals);
  CallTurn(const CallTurn&) = delete;
  ~CallTurn() { End(); }

  // Ends the calling thread's turn, if it has one. Call it before blocking.
  static void End();

  // The threads of the rivals that come after this call.
  const std::vector<int>& rivals() const { return rivals_; }
  // Whether the call and one of its rivals could swap their partners.
  bool can_swap() const { return can_swap_; }
  // One of those that does not fit this call's partner, if there is any.
  const std::optional<Call>& unlike_rival() const { return unlike_rival_; }

  // Resets the limits on holds, for the next test on a reused rank.
  static void Renew();

 private:
  std::vector<int> rivals_;
  bool can_swap_ = false;
  std::optional<Call> unlike_rival_;
};

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_CALL_TURN_H_
