// Moves and reduces the data of NCCL-on-CPU with a Gloo backend.

#ifndef LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_GLOO_LINK_H_
#define LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_GLOO_LINK_H_

#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/groups/internal/nccl_on_cpu/task_queue.h"
#include "lockstep/groups/internal/request.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"

namespace lockstep::internal::inline groups {

// NCCL gets only a pointer and a count. So does the result of this: it is a
// flat tensor over the memory from the first element of `tensor`, whatever its
// strides are. Autograd knows nothing of it.
at::Tensor RawMemory(const at::Tensor& tensor);
// Like RawMemory(), but with the sizes and strides of `tensor`.
at::Tensor Untracked(const at::Tensor& tensor);

// A send or a receive.
struct Transfer {
  at::Tensor data;  // From RawMemory().
  int peer = 0;
  bool sends = false;
  int communicator = 0;  // Only transfers with the same number are paired.
};

// Its methods block, and throw Gloo's errors. Any thread may make transfers,
// but only one may make collectives.
class GlooLink {
 public:
  explicit GlooLink(c10::intrusive_ptr<c10d::Backend> gloo)
      : gloo_(std::move(gloo)) {}

  c10d::Backend& gloo() const { return *gloo_; }

  // Returns once the peer of each transfer has called this for its own side.
  void Connect(const std::vector<Transfer>& transfers);

  // Starts all transfers, calls `meanwhile`, and waits for the receives. Sends
  // are copied and so do not block, like the smallest on NCCL. A program that
  // only may hang thus goes on, and all its calls are seen. Each send keeps
  // `token` alive until it has been received.
  void Run(const std::vector<Transfer>& transfers,
           absl::FunctionRef<void()> meanwhile,
           const std::shared_ptr<void>& token);

  // Sends `to[i]` to member i, and receives `from[i]` from it. Both are from
  // RawMemory(), or undefined for nothing.
  void Exchange(const Tensors& to, const Tensors& from);

  // Returns the reduction of `data`, which is flat, over all members.
  at::Tensor Reduce(const at::Tensor& data, const c10d::ReduceOp& reduce);

 private:
  c10::intrusive_ptr<c10d::Work> Post(const at::Tensor& data, int peer,
                                      bool sends, int tag);

  const c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex mutex_;
  // Each waits for the sends to one peer with one tag.
  std::map<std::pair<int, int>, TaskQueue> sends_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_NCCL_ON_CPU_GLOO_LINK_H_
