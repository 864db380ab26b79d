// Keeps tests that run side by side off each other's GPUs.
//
// A lease is a lock on some bytes of one file, which the kernel lifts when its
// holder dies. The file is a device by default, as Bazel's sandboxes share
// those, and neither /tmp nor /dev/shm.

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
  std::string name;  // For CUDA_VISIBLE_DEVICES.
  std::string id;    // The same in all processes, whatever they call it.
};

// `visible` is the value of CUDA_VISIBLE_DEVICES, or null.
std::vector<Gpu> GpusOf(const Machine& machine, const char* visible);

class GpuLease {
 public:
  // Takes `count` of the `candidates` at once, in turn with others who wait for
  // any of them. While it waits it keeps calling `may_wait`, whose error ends
  // that. An empty `file` stands for the default.
  static absl::StatusOr<GpuLease> Take(
      const std::string& file, const std::vector<Gpu>& candidates, int count,
      absl::FunctionRef<absl::Status()> may_wait);

  GpuLease(GpuLease&&) = default;
  GpuLease& operator=(GpuLease&&) = delete;
  ~GpuLease();

  // A value for CUDA_VISIBLE_DEVICES.
  const std::string& names() const { return names_; }

 private:
  explicit GpuLease(Fd file) : file_(std::move(file)) {}

  Fd file_;
  std::string names_;
};

}  // namespace lockstep::internal::inline runif

#endif  // LOCKSTEP_RUNIF_INTERNAL_GPU_LEASE_H_
