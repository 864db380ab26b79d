#include "lockstep/groups/internal/connect/connect.h"

#include "absl/functional/function_ref.h"
#include "lockstep/groups/checked.h"
#include "lockstep/groups/internal/checked_groups.h"
#include "lockstep/groups/internal/connect/safe_gloo.h"
#include "lockstep/groups/internal/nccl_on_cpu/backend.h"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"
#ifdef USE_C10D_NCCL
#include "torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
#endif

namespace lockstep::internal::inline groups {
namespace {

using BackendType = c10d::ProcessGroup::BackendType;

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

// Completes `backend_options`, and then calls `make` with a store and the size.
c10::intrusive_ptr<c10d::ProcessGroup> MakeGroup(
    const StorePtr& store, const GroupOptions& options, auto& backend_options,
    BackendType type, const std::vector<c10::DeviceType>& devices,
    absl::FunctionRef<BackendPtr(const StorePtr&, int size)> make) {
  backend_options.timeout = options.timeout;
  backend_options.group_name = options.name;
  backend_options.global_ranks_in_group = options.global_ranks;

  const int size = static_cast<int>(options.global_ranks.size());
  const auto own_store =
      c10::make_intrusive<c10d::PrefixStore>(options.name, store);
  BackendPtr backend = make(own_store, size);
  if (options.checked) {
    const auto check = options.name_is_generated ? CheckedUntilNamed : Checked;
    backend = check(std::move(backend), options.name,
                    {options.global_ranks.begin(), options.global_ranks.end()});
  }
  auto group =
      c10::make_intrusive<c10d::ProcessGroup>(own_store, options.rank, size);
  group->setDefaultBackend(type);
  for (const c10::DeviceType device : devices) {
    group->setBackend(device, type, backend);
  }
  group->setGroupName(options.name);
  return group;
}

}  // namespace

c10::intrusive_ptr<c10d::ProcessGroup> ConnectGloo(
    const c10::intrusive_ptr<c10d::Store>& store, const GroupOptions& options) {
  const auto gloo = GlooOptions(options.address, options.interface);
  std::vector<c10::DeviceType> devices = {c10::kCPU};
  if (options.device.is_cuda()) devices.push_back(c10::kCUDA);
  return MakeGroup(store, options, *gloo, BackendType::GLOO, devices,
                   [&](const StorePtr& own, int size) {
                     return c10::make_intrusive<SafeGloo>(own, options.rank,
                                                          size, gloo);
                   });
}

// A group of the type NCCL would make a CUDA tensor for each barrier.
c10::intrusive_ptr<c10d::ProcessGroup> ConnectNcclOnCpu(
    const c10::intrusive_ptr<c10d::Store>& store, const GroupOptions& options) {
  const auto gloo = GlooOptions(options.address, options.interface);
  return MakeGroup(store, options, *gloo, BackendType::CUSTOM, {c10::kCPU},
                   [&](const StorePtr& own, int size) {
                     return NewNcclOnCpu(own, options.rank, size, gloo,
                                         options.mode);
                   });
}

c10::intrusive_ptr<c10d::ProcessGroup> ConnectNccl(
    [[maybe_unused]] const c10::intrusive_ptr<c10d::Store>& store,
    [[maybe_unused]] const GroupOptions& options) {
#ifdef USE_C10D_NCCL
  const auto nccl = c10d::ProcessGroupNCCL::Options::create();
  auto group = MakeGroup(store, options, *nccl, BackendType::NCCL, {c10::kCUDA},
                         [&](const StorePtr& own, int size) {
                           return c10::make_intrusive<c10d::ProcessGroupNCCL>(
                               own, options.rank, size, nccl);
                         });
  const c10::intrusive_ptr<c10d::Backend> backend = group->getDefaultBackend();
  group->setBoundDeviceId(options.device);
  backend->setBoundDeviceId(options.device);
  if (options.mode != NcclMode::kLazy)
    backend->eagerConnectSingleDevice(options.device);
  return group;
#else
  TORCH_CHECK(false, "this LibTorch was built without NCCL");
#endif
}

}  // namespace lockstep::internal::inline groups
