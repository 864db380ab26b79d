// Data parallelism: each rank holds the whole module and works on its own part
// of the batch, and backward leaves all with the mean of their gradients.
//
//   lockstep::DistributedDataParallel ddp(net, group);
//   torch::optim::SGD optimizer(net->parameters(), 0.1);
//   for (const Batch& batch : batches) {
//     optimizer.zero_grad();
//     torch::mse_loss(ddp.forward(batch.x), batch.y).backward();
//     optimizer.step();
//   }
//
// Every rank must make the constructor's call, and the same forward and
// backward calls. Each blocks for at most the group's timeout. Load the module,
// move or convert it, and freeze parameters before you wrap it.
//
// Needs neither GoogleTest nor the harness.

#ifndef LOCKSTEP_PARALLEL_DDP_H_
#define LOCKSTEP_PARALLEL_DDP_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/parallel/internal/tensors_in.h"
#include "torch/csrc/distributed/c10d/ProcessGroup.hpp"
#include "torch/nn/module.h"

namespace lockstep {

struct DdpOptions {
  // Gradients are reduced in buckets of about this size, as they become ready.
  int64_t bucket_bytes = int64_t{25} << 20;
  // Lets a forward leave parameters unused, which may be different ones on each
  // rank. It costs a walk of the graph and one more allreduce. Without it, the
  // backward of such a forward throws.
  bool find_unused_parameters = false;
  // Whether each training step begins with rank 0's buffers.
  bool broadcast_buffers = true;
};

namespace internal::inline parallel {

// The part of DistributedDataParallel that does not depend on the module's
// type. It wraps LibTorch's c10d::Reducer, which hooks each parameter's
// gradient and averages them in buckets during backward. BeforeForward() and
// AfterForward() make the calls that the Reducer needs around a forward. They
// also add hooks that turn its silent failures into errors: a parameter that
// backward did not reach, a second backward, and a parameter that was replaced
// or unfrozen.
class DdpCore {
 public:
  DdpCore(std::shared_ptr<torch::nn::Module> module,
          c10::intrusive_ptr<c10d::ProcessGroup> group,
          const DdpOptions& options);

  void BeforeForward();
  void AfterForward(const std::vector<at::Tensor>& outputs);
  void SyncBuffers();

  // Sets whether the next backwards average gradients. Returns the old value.
  bool SetSync(bool sync);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace internal::inline parallel

template <typename Module>
class DistributedDataParallel {
 public:
  // While this scope lives, the backward of a forward only adds to the rank's
  // own gradients. The next backward of a forward outside it averages the whole
  // sum.
  class [[nodiscard]] NoSyncScope {
   public:
    explicit NoSyncScope(internal::DdpCore& core)
        : core_(core), outer_(core.SetSync(false)) {}
    NoSyncScope(const NoSyncScope&) = delete;
    NoSyncScope& operator=(const NoSyncScope&) = delete;
    ~NoSyncScope() { core_.SetSync(outer_); }

   private:
    internal::DdpCore& core_;
    const bool outer_;
  };

  // Gives the module rank 0's parameters and buffers. If the ranks' modules or
  // options differ, it throws c10::Error on all ranks and names the parameter.
  DistributedDataParallel(std::shared_ptr<Module> module,
                          c10::intrusive_ptr<c10d::ProcessGroup> group,
                          const DdpOptions& options = {})
      : module_(module), core_(std::move(module), std::move(group), options) {}
  DistributedDataParallel(const torch::nn::ModuleHolder<Module>& module,
                          c10::intrusive_ptr<c10d::ProcessGroup> group,
                          const DdpOptions& options = {})
      : DistributedDataParallel(module.ptr(), std::move(group), options) {}

  // Calls the module's forward(). One backward must then reach all its outputs.
  // Without grad mode, this does not communicate.
  template <typename... Arguments>
  auto forward(Arguments&&... arguments) {
    return Run([&] {
      return module_->forward(std::forward<Arguments>(arguments)...);
    });
  }

  // Like forward(), for a function `compute` that uses the module in any other
  // way.
  template <typename Function>
  auto Run(Function compute) {
    core_.BeforeForward();
    auto result = compute();
    std::vector<at::Tensor> outputs;
    internal::ForEachTensor(
        result, [&](const at::Tensor& each) { outputs.push_back(each); });
    core_.AfterForward(outputs);
    return result;
  }

  NoSyncScope NoSync() { return NoSyncScope(core_); }

  // Takes rank 0's buffers, as before an evaluation. Every rank must call it.
  void SyncBuffers() { core_.SyncBuffers(); }

  Module& module() const { return *module_; }

 private:
  std::shared_ptr<Module> module_;
  internal::DdpCore core_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_PARALLEL_DDP_H_
