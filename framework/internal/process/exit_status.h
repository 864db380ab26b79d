// How a process ended.

#ifndef LOCKSTEP_INTERNAL_PROCESS_EXIT_STATUS_H_
#define LOCKSTEP_INTERNAL_PROCESS_EXIT_STATUS_H_

#include <ostream>
#include <string>

namespace lockstep::internal::inline process {

class ExitStatus {
 public:
  static ExitStatus Exited(int code) { return {code, 0}; }
  static ExitStatus Killed(int signal) { return {0, signal}; }
  static ExitStatus FromWaitStatus(int status);

  bool ok() const { return code_ == 0 && signal_ == 0; }

  // The signal that ended the process, or 0 if it exited.
  int signal() const { return signal_; }

  // The status with which it exited, or 0 if a signal ended it.
  int code() const { return code_; }

  // Completes "rank 1 ...": "exited with status 3", "died of SIGSEGV (...)".
  std::string ToString() const;

  bool operator==(const ExitStatus&) const = default;

  friend std::ostream& operator<<(std::ostream& out, const ExitStatus& status) {
    return out << status.ToString();
  }

 private:
  ExitStatus(int code, int signal) : code_(code), signal_(signal) {}

  int code_;
  int signal_;
};

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_EXIT_STATUS_H_
