// Prevents tests that run at the same time from using the same GPUs.
//
// A lease is a lock on some bytes of one file, which the kernel releases when
// its holder dies. By default the file is a device, because Bazel's sandboxes
// share devices but neither /tmp nor /dev/shm.

#ifndef LOCKSTEP_RUNIF_INTERNAL_GPU_LEASE_H_
#define LOCKSTEP_RUNIF_INTERNAL_GPU_LEASE_H_

#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lockstep/internal/base/fd.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal::inline runif {

struct Gpu {
  // Its entry in the ranks' CUDA_VISIBLE_DEVICES: its UUID, if that is known.
  std::string name;
  // Identifies it across processes and releases: the hex digits of its UUID.
  std::string id;
};

// `visible` is the value of CUDA_VISIBLE_DEVICES, or null.
std::vector<Gpu> GpusOf(const Machine& machine, const char* visible);

class GpuLease {
 public:
  // Leases `count` of the `candidates`, all at once. It queues with other
  // processes that wait for any of them. While waiting it calls `may_wait`
  // repeatedly, and gives up if that returns an error. An empty `file` means
  // the default.
  static absl::StatusOr<GpuLease> Take(
      const std::string& file, const std::vector<Gpu>& candidates, int count,
      absl::FunctionRef<absl::Status()> may_wait);

  GpuLease(GpuLease&&) = default;
  GpuLease& operator=(GpuLease&&) = delete;
  ~GpuLease();

  // Returns the leased GPUs as a value for CUDA_VISIBLE_DEVICES.
  const std::string& names() const { return names_; }

 private:
  explicit GpuLease(Fd file) : file_(std::move(file)) {}

  Fd file_;
  std::string names_;
};

}  // namespace lockstep::internal::inline runif

#endif  // LOCKSTEP_RUNIF_INTERNAL_GPU_LEASE_H_
