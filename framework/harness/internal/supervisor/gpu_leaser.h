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

  // Leases any `count` GPUs, after giving back an earlier lease. Blocks until
  // they are free, and prints a note if that takes a while.
  absl::Status LeaseAny(int count) { return Lease(gpus_, count); }
  // Like LeaseAny(), but leases the first `count` GPUs. This is for a plain
  // test, which runs in this process and so sees all GPUs.
  absl::Status LeaseFirst(int count);

  void GiveBack() { lease_.reset(); }

  // Returns the environment variables that make ranks use the leased GPUs, if
  // any.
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
