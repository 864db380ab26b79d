// The clock for all deadlines and timestamps.

#ifndef LOCKSTEP_INTERNAL_BASE_CLOCK_H_
#define LOCKSTEP_INTERNAL_BASE_CLOCK_H_

#include <ctime>

#include "absl/time/time.h"

namespace lockstep::internal::inline base {

// Returns the time since boot. It never jumps, and all processes of a machine
// agree on it. It is safe to call in a signal handler.
inline absl::Duration Uptime() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return absl::DurationFromTimespec(now);
}

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_CLOCK_H_
