// How a process ended.

#ifndef LOCKSTEP_INTERNAL_PROCESS_EXIT_STATUS_H_
#define LOCKSTEP_INTERNAL_PROCESS_EXIT_STATUS_H_

#include <ostream>
#include <string>

namespace lockstep::internal::inline process {

struct ExitStatus {
  static ExitStatus Exited(int code) { return {.code = code}; }
  static ExitStatus Killed(int signal) { return {.signal = signal}; }
  static ExitStatus FromWaitStatus(int status);

  bool ok() const { return code == 0 && signal == 0; }

  // Completes "rank 1 ...": "exited with status 3", "died of SIGSEGV (...)".
  std::string ToString() const;

  bool operator==(const ExitStatus&) const = default;

  friend std::ostream& operator<<(std::ostream& out, const ExitStatus& status) {
    return out << status.ToString();
  }

  int code = 0;    // The status with which it exited, or 0 if it was killed.
  int signal = 0;  // The signal that killed it, or 0 if it exited.
};

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_EXIT_STATUS_H_
