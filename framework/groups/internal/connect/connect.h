// Makes process groups.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CONNECT_CONNECT_H_
#define LOCKSTEP_GROUPS_INTERNAL_CONNECT_CONNECT_H_

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "c10/core/Device.h"
#include "lockstep/check/nccl_mode.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
#include "torch/csrc/distributed/c10d/Store.hpp"

namespace lockstep::internal::inline groups {

struct GroupOptions {
  // The name must be unique among the groups that share a store.
  std::string name;
  // The members' world ranks, and this rank's index in that list.
  std::vector<uint64_t> global_ranks;
  int rank = 0;
  c10::Device device = c10::kCPU;
  std::chrono::milliseconds timeout{};
  // Gloo listens on `interface` if that is set, and otherwise on `address`.
  std::string address = "127.0.0.1";
  std::string interface;
  // Real NCCL has one mode, and is eager unless this is kLazy.
  NcclMode mode = NcclMode::kLazyAndEager;
  // Whether to wrap the backend with Checked().
  bool checked = false;
  // Whether reports are to use any other name that the program gives the group.
  bool name_is_generated = false;
};

// Creates a Gloo group. Every member must make the call, which blocks until all
// have.
c10::intrusive_ptr<c10d::ProcessGroup> ConnectGloo(
    const c10::intrusive_ptr<c10d::Store>& store, const GroupOptions& options);

// Like ConnectGloo(), for NCCL on `options.device`. Throws in a build without
// NCCL.
c10::intrusive_ptr<c10d::ProcessGroup> ConnectNccl(
    const c10::intrusive_ptr<c10d::Store>& store, const GroupOptions& options);

// Like ConnectGloo(), for NCCL-on-CPU.
c10::intrusive_ptr<c10d::ProcessGroup> ConnectNcclOnCpu(
    const c10::intrusive_ptr<c10d::Store>& store, const GroupOptions& options);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CONNECT_CONNECT_H_
