// Keeps the errors of failed calls until the program has received them.
//
// Future::wait() and Work::isCompleted() do not throw, so a program can take a
// failed call for a good one. All of this is thread-safe, and about the calling
// process alone.

#ifndef LOCKSTEP_CHECK_INTERNAL_RANK_CALL_ERRORS_H_
#define LOCKSTEP_CHECK_INTERNAL_RANK_CALL_ERRORS_H_

#include <exception>
#include <string>
#include <vector>

#include "lockstep/check/internal/rank/in_flight_call.h"

namespace lockstep::internal::inline check {

struct CallError {
  std::exception_ptr exception;
  std::string message;
  // Whether it may stem from a peer that is gone or silent. Such a cause fails
  // all calls of a group together, and a program learns of it only once.
  bool from_a_peer = false;
};

// The call has failed. If nothing explains that by the end of the test, and the
// program has not received the error, ReportUnreceivedErrors() reports it.
void NoteCallError(const InFlightCall& flight, CallError error);

// The future of a failed call has completed, and nothing had waited for it. The
// program may have dropped it while it unwound from an earlier call's error.
void NoteFutureUnattended(const InFlightCall& flight);

// The program has been thrown the error of this call, or has read it from a
// work. The exception may be null.
void NoteErrorReceived(const InFlightCall& flight, const CallError& error);
// The backend has thrown instead of taking a call.
void NoteCallRefused();

// An exception is about to be thrown again, which is how a future passes its
// error on. It may be any exception. `thrower` is the address of the code.
void NoteRethrow(const std::exception_ptr& exception, const void* thrower);
// An exception has been caught and is being stored.
void NoteCapture(const std::exception_ptr& exception);

// Lives while the calling thread runs the callbacks of a future. There an error
// counts as received only if it is not stored again, as Future::then() stores
// it in the next future.
class InCallbacks {
 public:
  InCallbacks();
  InCallbacks(const InCallbacks&) = delete;
  ~InCallbacks();

 private:
  friend void NoteRethrow(const std::exception_ptr&, const void*);
  friend void NoteCapture(const std::exception_ptr&);

  InCallbacks* const outer_;
  std::vector<std::exception_ptr> thrown_;
};

// While one lives, NoteRethrow() ignores the calling thread.
class UnseenRethrow {
 public:
  UnseenRethrow();
  UnseenRethrow(const UnseenRethrow&) = delete;
  ~UnseenRethrow();
};

// Whether the program has received the error of any call since `flight` began.
bool ReceivedErrorSince(const InFlightCall& flight);

// The program no longer cares about the outcome of the call.
void ForgetCallError(const InFlightCall& flight);

void ReportUnreceivedErrors();

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_CALL_ERRORS_H_
