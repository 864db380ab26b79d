// Keeps the errors of failed calls until the program has received them.
//
// Future::wait() and Work::isCompleted() do not throw, so a program can mistake
// a failed call for a successful one. These functions are thread-safe, and
// concern only the calling process.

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
  // Whether the cause may be a peer that has died or does not respond. That
  // fails all calls of a group together, and a program sees the error only
  // once.
  bool from_a_peer = false;
};

// Notes that the call has failed. ReportUnreceivedErrors() will report it,
// unless the program receives the error or something else in the test explains
// it.
void NoteCallError(const InFlightCall& in_flight, CallError error);

// Notes that the future of a failed call completed while nothing was waiting
// for it. The program may have dropped the future while it unwound from an
// earlier call's error.
void NoteFutureUnattended(const InFlightCall& in_flight);

// Notes that the error of this call was thrown to the program, or that the
// program read it from a work. `error.exception` may be null.
void NoteErrorReceived(const InFlightCall& in_flight, const CallError& error);
// Notes that the backend threw an exception instead of accepting a call.
void NoteCallRefused();

// Notes that an exception is about to be rethrown, which is how a future passes
// its error on. It is called for every exception, not only for errors of calls.
// `thrower` is the address of the code that rethrows.
void NoteRethrow(const std::exception_ptr& exception, const void* thrower);
// Notes that an exception has been caught and is being stored in an
// exception_ptr.
void NoteCapture(const std::exception_ptr& exception);

// Marks the calling thread as running the callbacks of a future. In a callback,
// an error counts as received only if it is not stored again, because
// Future::then() catches it just to store it in the next future.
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

// While an UnseenRethrow lives, NoteRethrow() ignores the calling thread.
class UnseenRethrow {
 public:
  UnseenRethrow();
  UnseenRethrow(const UnseenRethrow&) = delete;
  ~UnseenRethrow();
};

// Whether the program has received the error of any call since `in_flight`
// began.
bool ReceivedErrorSince(const InFlightCall& in_flight);

// Drops the call's error, because the program no longer needs its outcome.
void ForgetCallError(const InFlightCall& in_flight);

// Reports the errors that the program never received, once for each call site.
void ReportUnreceivedErrors();

}  // namespace lockstep::internal::inline check

#endif  // LOCKSTEP_CHECK_INTERNAL_RANK_CALL_ERRORS_H_
