// What the checker does between the end of a rank's test and its verdict.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_FINISH_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_FINISH_H_

#include "absl/functional/function_ref.h"

namespace lockstep::internal::inline check {

// Counts a call's future as open. It is destroyed once the future's callbacks
// have run.
class OpenFuture {
 public:
  OpenFuture();
  OpenFuture(const OpenFuture&) = delete;
  ~OpenFuture();
};

bool AnyFutureIsOpen();

// Blocks until no future is open. To the supervisor, the thread looks as if it
// were in Future::wait().
void AwaitOpenFutures();

// Lets the callbacks of this process's calls run, and then reports the work
// that nobody observed and the errors that nobody received.
//
// If a future is open, it first calls `await_futures`, which must block until
// no future is open or the remaining ones can no longer complete.
void FinishCalls(absl::FunctionRef<void()> await_futures);

// Has FinishCalls() call `hook` between those two steps.
void BeforeFinishingCalls(void (*hook)());

// Whether a thread is in FinishCalls().
bool IsFinishingCalls();

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_FINISH_H_
