// What a launch throws when one of its workers fails.

#ifndef LOCKSTEP_LAUNCH_LAUNCH_ERROR_H_
#define LOCKSTEP_LAUNCH_LAUNCH_ERROR_H_

#include <stdexcept>
#include <string>

namespace lockstep {

// Thrown in the launching process. It names the worker that failed first, and
// what() has that worker's message and stack. A lost connection is not counted
// if another worker's failure may have caused it.
class LaunchError : public std::runtime_error {
 public:
  enum class Cause {
    kException,
    kCrash,  // Death by a signal.
    kExit,   // An exit() that was not the launcher's.
    kTimeout,
    // The worker failed a GoogleTest assertion and left its peers waiting.
    kAssertion,
    kNotStarted,
  };

  LaunchError(int rank, Cause cause, const std::string& message)
      : std::runtime_error(message), rank_(rank), cause_(cause) {}

  // The worker's rank among the workers of all nodes.
  int rank() const { return rank_; }
  Cause cause() const { return cause_; }

 private:
  int rank_;
  Cause cause_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCH_LAUNCH_ERROR_H_
