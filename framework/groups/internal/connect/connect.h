// Makes process groups.

#ifndef LOCKSTEP_GROUPS_INTERNAL_CONNECT_CONNECT_H_
#define LOCKSTEP_GROUPS_INTERNAL_CONNECT_CONNECT_H_

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "c10/core/Device.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
#include "torch/csrc/distributed/c10d/Store.hpp"

namespace lockstep::internal::inline groups {

struct GroupOptions {
  // Unique among the groups that share a store.
  std::string name;
  // The members' ranks in the world, and our place in that list.
  std::vector<uint64_t> global_ranks;
  int rank = 0;
  c10::Device device = c10::kCPU;
  std::chrono::milliseconds timeout{};
  // Where Gloo listens: on the interface if one is named.
  std::string address = "127.0.0.1";
  std::string interface;
  // Whether a test's checker is to see the calls.
  bool checked = false;
};

// Every member must make the call, which blocks until all have.
c10::intrusive_ptr<c10d::ProcessGroup> ConnectGloo(
    const c10::intrusive_ptr<c10d::Store>& store, const GroupOptions& options);

// The same for NCCL, on `options.device`. Throws in a build without NCCL.
c10::intrusive_ptr<c10d::ProcessGroup> ConnectNccl(
    const c10::intrusive_ptr<c10d::Store>& store, const GroupOptions& options);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_CONNECT_CONNECT_H_
