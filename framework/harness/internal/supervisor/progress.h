// Tells the user how far a case with many runs has got.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROGRESS_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROGRESS_H_

#include <cstdio>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "lockstep/internal/base/clock.h"

namespace lockstep::internal::inline supervisor {

class Progress {
 public:
  // Prints a line, unless the last one was less than 5 s ago.
  template <typename... Words>
  void Say(const Words&... words) {
    if (Uptime() < next_) return;
    next_ = Uptime() + kInterval;
    std::puts(absl::StrCat("[ EXPLORE  ] ", words...).c_str());
    std::fflush(stdout);
  }

 private:
  static constexpr absl::Duration kInterval = absl::Seconds(5);

  absl::Duration next_ = Uptime() + kInterval;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROGRESS_H_
