// Keeps the errors of failed calls until the program has received them.
//
// Future::wait() and Work::isCompleted() do not throw, so a program can take a
// failed call for a good one. All of this is thread-safe, and about the calling
// process alone.

#ifndef LOCKSTEP_CHECK_CALL_ERRORS_H_
#define LOCKSTEP_CHECK_CALL_ERRORS_H_

#include <exception>
#include <string>

#include "lockstep/check/flight.h"

namespace lockstep::internal {

struct CallError {
  std::exception_ptr exception;
  std::string message;
  // Whether it may stem from a peer that is gone or silent. Such a cause fails
  // all calls in flight together, and a program learns of it only once.
  bool from_a_peer = false;
};

// The call has failed. If nothing explains that by the end of the test, and the
// program has not received the error, ReportUnreceivedErrors() reports it.
void NoteCallError(const Flight& flight, CallError error);

// The program has been thrown this error, or has read it from a work. `flight`
// is null if the backend never took the call.
void NoteErrorReceived(const Flight* flight, bool from_a_peer);

// An exception is about to be thrown again, which is how a future passes its
// error on. It may be any exception.
void NoteRethrow(const std::exception_ptr& exception);

// While one lives, NoteRethrow() ignores the calling thread.
class UnseenRethrow {
 public:
  UnseenRethrow();
  UnseenRethrow(const UnseenRethrow&) = delete;
  ~UnseenRethrow();
};

// Whether the program has received the error of any call since `flight` began.
bool ReceivedErrorSince(const Flight& flight);

// The program no longer cares about the outcome of the call.
void ForgetCallError(const Flight& flight);

void ReportUnreceivedErrors();

}  // namespace lockstep::internal

#endif  // LOCKSTEP_CHECK_CALL_ERRORS_H_
