// The future that a program gets for a checked call.
//
// Future::wait() is not virtual, so the checker cannot tell a use of a buffer
// after that wait from one before it. It can, however, hold back the completion
// of a future that nobody waits for yet, as a slower backend would. The call
// stays in flight meanwhile, so an early use is found even if the backend was
// quick. A program that polls completed() cannot be detected and has to wait
// until the hold expires, so holds are short and few. A future that has failed
// is held back too. That shows whether the program waits for it, and makes its
// callbacks run under our control.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CHECKED_FUTURE_H_
#define LOCKSTEP_GROUPS_INTERNAL_CHECKED_FUTURE_H_

#include <cstdint>

#include "ATen/core/ivalue.h"
#include "lockstep/groups/internal/call_state.h"

namespace lockstep::internal::inline groups {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// Completes `own` as `real` completes, with the caller's tensors in place of
// the shadows. The `calls` end before that, so they are no longer in flight
// when the callbacks of `own` run. `gives_result` is for the future of
// getFutureResult(), which is never held back.
void ForwardCompletion(c10::ivalue::Future& real, const FuturePtr& own,
                       const CallStates& calls, bool gives_result);

// On NCCL a future is complete at once, so its callbacks make their calls
// before the thread that added them goes on. To keep that order on NCCL-on-CPU,
// this blocks until the callbacks of the thread's earlier collectives have run,
// and those of other threads' collectives in `group`. Returns false if it had
// to overtake one that was blocked.
bool AwaitEarlierCallbacks(uint64_t group);

// Resets the limit on holds, so that each test on a reused rank gets as many as
// the first.
void RenewHoldBudget();

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CHECKED_FUTURE_H_
