// Describes the exception that is being handled.

#ifndef LOCKSTEP_HARNESS_EXCEPTION_TEXT_H_
#define LOCKSTEP_HARNESS_EXCEPTION_TEXT_H_

#include <string>

namespace lockstep::internal {

struct ExceptionText {
  std::string type;
  std::string message;
};

// Call it only while there is a current exception.
ExceptionText DescribeCurrentException();

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_EXCEPTION_TEXT_H_
