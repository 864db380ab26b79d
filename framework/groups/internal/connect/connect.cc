#include "lockstep/groups/internal/connect/connect.h"

#include "lockstep/groups/checked.h"
#include "lockstep/groups/internal/connect/safe_gloo.h"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"
#ifdef USE_C10D_NCCL
#include "torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
#endif

namespace lockstep::internal::inline groups {
namespace {

using BackendType = c10d::ProcessGroup::BackendType;

template <typename Backend>
c10::intrusive_ptr<c10d::ProcessGroup> MakeGroup(
    const c10::intrusive_ptr<c10d::Store>& store, const GroupOptions& options,
    c10::intrusive_ptr<typename Backend::Options> backend_options,
    BackendType type, const std::vector<c10::DeviceType>& devices) {
  backend_options->timeout = options.timeout;
  backend_options->group_name = options.name;
  backend_options->global_ranks_in_group = options.global_ranks;

  const int size = static_cast<int>(options.global_ranks.size());
  const auto own_store =
      c10::make_intrusive<c10d::PrefixStore>(options.name, store);
  c10::intrusive_ptr<c10d::Backend> backend = c10::make_intrusive<Backend>(
      own_store, options.rank, size, std::move(backend_options));
  if (options.checked) {
    backend =
        Checked(std::move(backend), options.name,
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
  auto gloo = c10d::ProcessGroupGloo::Options::create();
  gloo->devices.push_back(
      options.interface.empty()
          ? c10d::ProcessGroupGloo::createDeviceForHostname(options.address)
          : c10d::ProcessGroupGloo::createDeviceForInterface(
                options.interface));
  std::vector<c10::DeviceType> devices = {c10::kCPU};
  if (options.device.is_cuda()) devices.push_back(c10::kCUDA);
  return MakeGroup<SafeGloo>(store, options, std::move(gloo), BackendType::GLOO,
                             devices);
}

c10::intrusive_ptr<c10d::ProcessGroup> ConnectNccl(
    [[maybe_unused]] const c10::intrusive_ptr<c10d::Store>& store,
    [[maybe_unused]] const GroupOptions& options) {
#ifdef USE_C10D_NCCL
  auto group = MakeGroup<c10d::ProcessGroupNCCL>(
      store, options, c10d::ProcessGroupNCCL::Options::create(),
      BackendType::NCCL, {c10::kCUDA});
  const c10::intrusive_ptr<c10d::Backend> backend = group->getDefaultBackend();
  group->setBoundDeviceId(options.device);
  backend->setBoundDeviceId(options.device);
  // Otherwise NCCL would connect during the test's first collective.
  backend->eagerConnectSingleDevice(options.device);
  return group;
#else
  TORCH_CHECK(false, "this LibTorch was built without NCCL");
#endif
}

}  // namespace lockstep::internal::inline groups
