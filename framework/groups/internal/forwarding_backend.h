// A base class that forwards every method that does not communicate to another
// backend.

#ifndef LOCKSTEP_GROUPS_INTERNAL_FORWARDING_BACKEND_H_
#define LOCKSTEP_GROUPS_INTERNAL_FORWARDING_BACKEND_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "lockstep/groups/internal/torch_version.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"

namespace lockstep::internal::inline groups {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

class ForwardingBackend : public c10d::Backend {
 public:
  explicit ForwardingBackend(BackendPtr real)
      : Backend(real->getRank(), real->getSize()), real_(std::move(real)) {
    pg_uid_ = real_->getGroupUid();
    pg_desc_ = real_->getGroupDesc();
    bound_device_id_ = real_->getBoundDeviceId();
  }

  const BackendPtr& real() const { return real_; }

  const std::string getBackendName() const override {
    return real_->getBackendName();
  }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return real_->getBackendOptions();
  }
  bool supportsSplitting() const override { return real_->supportsSplitting(); }
  bool supportsCoalescing() const override {
    return real_->supportsCoalescing();
  }
  bool supportsTimeEstimation() const override {
    return real_->supportsTimeEstimation();
  }
  bool supportsShrinking() const override { return real_->supportsShrinking(); }
  bool supportsTensorAlloc(c10::DeviceIndex device) override {
    return real_->supportsTensorAlloc(device);
  }

  void setSequenceNumberForGroup() override {
    real_->setSequenceNumberForGroup();
  }
  uint64_t getSequenceNumberForGroup() override {
    return real_->getSequenceNumberForGroup();
  }
  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override {
    onCompletionHook_ = hook;  // For hasHooks().
    real_->registerOnCompletionHook(std::move(hook));
  }
  void enableCollectivesTiming() override { real_->enableCollectivesTiming(); }
  void setGroupUid(const std::string& uid) override {
    pg_uid_ = uid;
    real_->setGroupUid(uid);
  }
  void eagerConnectSingleDevice(at::Device device) override {
    // Before LibTorch 2.14, setBoundDeviceId() is not virtual, so it was not
    // forwarded.
    if (bound_device_id_) real_->setBoundDeviceId(bound_device_id_);
    real_->eagerConnectSingleDevice(device);
  }
  c10d::ErrorType getError() override { return real_->getError(); }
  std::shared_ptr<c10::Allocator> getMemAllocator() override {
    return real_->getMemAllocator();
  }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    return real_->allocateTensor(size, options);
  }

#if LOCKSTEP_TORCH_AT_LEAST(2, 12)
  void suspend() override { real_->suspend(); }
  void resume() override { real_->resume(); }
  std::unordered_map<std::string, uint64_t> getMemoryStats() override {
    return real_->getMemoryStats();
  }
#endif

#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
  std::optional<at::Device> getBoundDeviceId() const override {
    return real_->getBoundDeviceId();
  }
  void setBoundDeviceId(std::optional<at::Device> device) override {
    real_->setBoundDeviceId(device);
    bound_device_id_ = device;
  }
  void addEphemeralTimeout(const std::chrono::milliseconds& timeout) override {
    real_->addEphemeralTimeout(timeout);
  }
  bool supportsReconfigure() const override {
    return real_->supportsReconfigure();
  }
  bool supportsWindow() const override { return real_->supportsWindow(); }
  c10::intrusive_ptr<c10d::Window> new_window(
      const std::optional<at::Tensor>& tensor) override {
    return real_->new_window(tensor);
  }
  void registerAbortHook(int64_t id, c10d::AbortHook hook) override {
    real_->registerAbortHook(id, std::move(hook));
  }
  void unregisterAbortHook(int64_t id) override {
    real_->unregisterAbortHook(id);
  }
#endif

 private:
  const BackendPtr real_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_FORWARDING_BACKEND_H_
