#include "lockstep/groups/internal/backend_facts.h"

#include "absl/time/time.h"
#include "lockstep/check/internal/common/call.h"
#include "lockstep/groups/internal/nccl_facts.h"

namespace lockstep::internal::inline groups {
namespace {

c10::intrusive_ptr<c10d::Backend::Options> OptionsOrNull(
    c10d::Backend& backend) {
  try {
    return backend.getBackendOptions();
  } catch (const c10::Error&) {
    return nullptr;
  }
}

}  // namespace

Family FamilyOf(const c10d::Backend& backend) {
  if (dynamic_cast<const HasNcclMode*>(&backend) != nullptr)
    return Family::kNcclOnCpu;
  try {
    const std::string name = backend.getBackendName();
    if (name == "gloo") return Family::kGloo;
    if (name == "nccl" || name == "nccl2" || name == "nccl-lazy")
      return Family::kNccl;
    return Family::kOther;
  } catch (const c10::Error&) {
    return Family::kOther;
  }
}

// A ProcessGroupNCCL does not tell whether it has connected eagerly. PyTorch
// does that whenever it binds a device.
NcclMode ModeOf(const c10d::Backend& backend, bool connected_eagerly) {
  if (const auto* on_cpu = dynamic_cast<const HasNcclMode*>(&backend))
    return on_cpu->nccl_mode();
  if (FamilyOf(backend) != Family::kNccl) return NcclMode::kLazy;
  const std::string name = backend.getBackendName();
  const bool is_eager =
      name == "nccl2" ||
      (name == "nccl" && (connected_eagerly || backend.getBoundDeviceId()));
  return is_eager ? NcclMode::kEager : NcclMode::kLazy;
}

bool HasShortTimeout(c10d::Backend& backend) {
  const auto options = OptionsOrNull(backend);
  return options && absl::FromChrono(options->timeout) <= kLongestOwnTimeout;
}

std::string NameInOptions(c10d::Backend& backend) {
  const auto options = OptionsOrNull(backend);
  return options ? options->group_name : "";
}

}  // namespace lockstep::internal::inline groups
