// What a launched function is told about its process.

#ifndef LOCKSTEP_LAUNCH_WORKER_H_
#define LOCKSTEP_LAUNCH_WORKER_H_

#include <filesystem>
#include <utility>

#include "c10/core/Device.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
#include "torch/csrc/distributed/c10d/Store.hpp"

namespace lockstep {
namespace internal::inline groups {
class Membership;
}  // namespace internal::inline groups

// A launched function gets this as its first argument, in the worker's process.
// Only group() and store() can block.
class Worker {
 public:
  // For Lockstep's own use.
  Worker(internal::Membership& membership, std::filesystem::path dir)
      : membership_(membership), dir_(std::move(dir)) {}

  // This worker's rank among the workers of all nodes, and their number.
  int rank() const;
  int world_size() const;

  // Its rank among the workers that this node has launched, and their number.
  int local_rank() const;
  int local_world_size() const;

  int node_rank() const;

  // Where this worker's tensors belong.
  c10::Device device() const;

  // The group of all workers and its store. The group is on NCCL if they have
  // GPUs, and otherwise on Gloo. With `connect_lazily`, the first call of
  // either blocks until all workers have made one, or `group_timeout` has
  // passed.
  const c10::intrusive_ptr<c10d::ProcessGroup>& group() const;
  c10::intrusive_ptr<c10d::Store> store() const;

  // A new directory, common to the workers of this launch. It is removed when
  // the Launch is destroyed, or its process dies.
  const std::filesystem::path& dir() const { return dir_; }

 private:
  internal::Membership& membership_;
  const std::filesystem::path dir_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCH_WORKER_H_
