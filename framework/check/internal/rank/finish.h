// What the checker does between the end of a rank's test and its verdict.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_FINISH_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_FINISH_H_

#include "absl/functional/function_ref.h"

namespace lockstep::internal::inline check {

// Stands for a future of a call until its callbacks have run.
class OpenFuture {
 public:
  OpenFuture();
  OpenFuture(const OpenFuture&) = delete;
  ~OpenFuture();
};

bool AnyFutureIsOpen();

// Blocks until none is, in the way in which Future::wait() does.
void AwaitOpenFutures();

// Lets the callbacks of this process's calls run, and then reports the work
// that nobody observed and the errors that nobody received.
//
// If a future is open, it calls `await_futures`. That is to block until none
// is, or until those that are left can no longer complete.
void FinishCalls(absl::FunctionRef<void()> await_futures);

// Whether a thread is in FinishCalls().
bool IsFinishingCalls();

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_FINISH_H_
