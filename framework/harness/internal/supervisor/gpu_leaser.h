// Leases this machine's GPUs for one test at a time.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_GPU_LEASER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_GPU_LEASER_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lockstep/harness/internal/common/flags.h"
#include "lockstep/runif/internal/gpu_lease.h"

namespace lockstep::internal::inline supervisor {

class GpuLeaser {
 public:
  // `kill_time` is the Uptime() at which Bazel kills this program.
  GpuLeaser(const Flags& flags, const Machine& machine,
            absl::Duration kill_time);

  // Both block until the GPUs are free, and say so if that takes a while. Both
  // give back an earlier lease first.
  absl::Status LeaseAny(int count) { return Lease(gpus_, count); }
  // For a test that runs in this process, and so sees all the GPUs.
  absl::Status LeaseFirst(int count);

  void GiveBack() { lease_.reset(); }

  // For ranks that are to use the lease. Empty if there is none.
  std::vector<std::pair<std::string, std::string>> Variables() const;

 private:
  absl::Status Lease(const std::vector<Gpu>& candidates, int count);

  const std::optional<std::string> file_;
  const std::vector<Gpu> gpus_;
  const absl::Duration kill_time_;
  std::optional<GpuLease> lease_;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_GPU_LEASER_H_
