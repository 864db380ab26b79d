// Applies NCCL's rules of order to a running program.

#ifndef LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_WATCH_H_
#define LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_WATCH_H_

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "lockstep/check/internal/supervisor/nccl/rules.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::internal::inline nccl {

// The supervisor, or a launcher, gives the ranks' events to rules(), and calls
// Look() periodically.
class NcclWatch {
 public:
  // A hang is reported once it has been seen for this long. By then the ranks
  // have made the other calls that belong in its report.
  static constexpr absl::Duration kSettlingTime = absl::Milliseconds(100);

  explicit NcclWatch(int world_size) : rules_(world_size) {}

  NcclRules& rules() { return rules_; }

  // Returns a `deadlock` if a hang has lasted for `settling_time`. `calls` is
  // needed only if operations are pending, and `finished` has an entry for each
  // rank.
  std::optional<Finding> Look(
      absl::FunctionRef<CallTableSnapshot()> calls,
      const std::vector<bool>& finished,
      absl::FunctionRef<std::vector<ThreadInfo>(int rank)> threads_of,
      absl::Duration settling_time);

 private:
  NcclRules rules_;
  std::optional<absl::Duration> first_seen_;  // An Uptime().
};

}  // namespace lockstep::internal::inline nccl

#endif  // LOCKSTEP_CHECK_INTERNAL_SUPERVISOR_NCCL_WATCH_H_
