// A backend for CPU tensors that behaves as ProcessGroupNCCL does, for code
// that makes its own backends. For Group(), use Backend::kNcclOnCpu.
//
//   c10::intrusive_ptr<c10d::Backend> backend =
//       lockstep::MakeNcclOnCpu(store, rank, size, {.name = "pipeline"});
//
// It takes and refuses the arguments that NCCL does, and gives NCCL's results.
// Gloo moves the bytes, so it needs no GPU and no CUDA. This needs no
// GoogleTest.

#ifndef LOCKSTEP_GROUPS_NCCL_ON_CPU_H_
#define LOCKSTEP_GROUPS_NCCL_ON_CPU_H_

#include <string>

#include "absl/time/time.h"
// IWYU pragma: begin_exports
#include "lockstep/check/nccl_mode.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"
#include "torch/csrc/distributed/c10d/Store.hpp"
// IWYU pragma: end_exports

namespace lockstep {

struct NcclOnCpuOptions {
  std::string name = "nccl_on_cpu";  // For reports.
  NcclMode mode = NcclMode::kLazyAndEager;
  absl::Duration timeout = absl::Minutes(10);
};

// Connects member `rank` of a group of `size`. Every member must make the call
// with the same options and store. It blocks until all have. Groups with
// different members that share a store need different names. Gloo listens on
// the interface that GLOO_SOCKET_IFNAME names, and otherwise on loopback.
//
// In a test the result is already Checked(), so that a program which may hang
// on NCCL fails. Throws std::invalid_argument unless 0 <= rank < size and there
// is a store.
c10::intrusive_ptr<c10d::Backend> MakeNcclOnCpu(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    const NcclOnCpuOptions& options = {});

}  // namespace lockstep

#endif  // LOCKSTEP_GROUPS_NCCL_ON_CPU_H_
