#include "lockstep/groups/internal/connect/safe_gloo.h"

#include <utility>

#include "torch/csrc/distributed/c10d/HashStore.hpp"

namespace lockstep::internal::inline groups {
namespace {

struct WorkAccess : c10d::Work {
  static c10d::OpType& TypeOf(c10d::Work& work) {
    return work.*&WorkAccess::opType_;
  }
};

}  // namespace

c10::intrusive_ptr<c10d::ProcessGroupGloo::Options> GlooOptions(
    const std::string& address, const std::string& interface) {
  auto options = c10d::ProcessGroupGloo::Options::create();
  options->devices.push_back(
      interface.empty()
          ? c10d::ProcessGroupGloo::createDeviceForHostname(address)
          : c10d::ProcessGroupGloo::createDeviceForInterface(interface));
  return options;
}

c10::intrusive_ptr<c10d::Work> SafeGloo::allreduce(
    std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) {
  if (tensors.empty() || !tensors[0].defined() || !tensors[0].is_sparse())
    return ProcessGroupGloo::allreduce(tensors, options);
  return QueueAs(c10d::OpType::ALLREDUCE, [&](SafeGloo& idle) {
    idle.ProcessGroupGloo::allreduce(tensors, options);
  });
}

c10::intrusive_ptr<c10d::Work> SafeGloo::allgather_coalesced(
    std::vector<std::vector<at::Tensor>>& outputs,
    std::vector<at::Tensor>& inputs, const c10d::AllgatherOptions& options) {
  return QueueAs(c10d::OpType::ALLGATHER, [&](SafeGloo& idle) {
    idle.ProcessGroupGloo::allgather_coalesced(outputs, inputs, options);
  });
}

c10::intrusive_ptr<c10d::Work> SafeGloo::QueueAs(
    c10d::OpType type, absl::FunctionRef<void(SafeGloo& idle)> make_call) {
  const std::scoped_lock lock(idle_mutex_);
  if (!idle_) {
    const auto options = Options::create();
    options->devices = options_->devices;
    options->threads = 0;
    idle_ = c10::make_intrusive<SafeGloo>(
        c10::make_intrusive<c10d::HashStore>(), 0, 1, options);
  }
  // A reconfigure() may have changed any of these.
  const_cast<int&>(idle_->rank_) = rank_;
  const_cast<int&>(idle_->size_) = size_;
  idle_->contexts_ = contexts_;
  idle_->collectiveCounter_ = collectiveCounter_;
  idle_->seq_ = seq_;

  make_call(*idle_);
  collectiveCounter_ = idle_->collectiveCounter_;
  seq_ = idle_->seq_;
  idle_->contexts_.clear();
  const c10::intrusive_ptr<AsyncWork> work = idle_->workQueue_.front();
  idle_->workQueue_.pop_front();
  WorkAccess::TypeOf(*work) = type;
  enqueue(work);
  return work;
}

}  // namespace lockstep::internal::inline groups
