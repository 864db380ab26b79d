#include "lockstep/runif/internal/gpu_probe.h"

#include <dlfcn.h>

#include <cstdlib>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/process/run_in_child.h"

namespace lockstep::internal::inline runif {
namespace {

// These are from cuda.h, which a build without CUDA does not have.
constexpr int kSuccess = 0;
constexpr int kErrorNoDevice = 100;
constexpr int kComputeCapabilityMajor = 75;

constexpr int kFirstCapabilityWithBf16 = 8;
constexpr absl::Duration kLimit = absl::Seconds(30);

template <typename... Arguments>
int Call(void* driver, const char* name, Arguments... arguments) {
  const auto function =
      reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  return function == nullptr ? -1 : function(arguments...);
}

Gpus AskDriver(void* driver) {
  Gpus gpus;
  int result = Call(driver, "cuInit", 0U);
  if (result == kSuccess) {
    result = Call(driver, "cuDeviceGetCount", &gpus.count);
  }
  if (result != kSuccess && result != kErrorNoDevice) {
    return {.note = absl::StrCat("the CUDA driver gave error ", result)};
  }
  if (gpus.count == 0) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible == nullptr) return {.note = "this machine has no GPU"};
    return {
        .note = absl::StrCat(
            "this machine has no GPU within CUDA_VISIBLE_DEVICES=", visible)};
  }

  gpus.bf16 = true;
  for (int i = 0; i < gpus.count; ++i) {
    int device = 0;
    int major = 0;
    Call(driver, "cuDeviceGet", &device, i);
    Call(driver, "cuDeviceGetAttribute", &major, kComputeCapabilityMajor,
         device);
    gpus.bf16 = gpus.bf16 && major >= kFirstCapabilityWithBf16;
    // Unlike cuDeviceGetUuid(), _v2 distinguishes the parts of a MIG device.
    char uuid[16] = {};
    if (Call(driver, "cuDeviceGetUuid_v2", &uuid[0], device) == kSuccess)
      gpus.uuids.push_back(absl::BytesToHexString({uuid, sizeof(uuid)}));
  }
  if (std::ssize(gpus.uuids) < gpus.count) gpus.uuids.clear();
  return gpus;
}

}  // namespace

bool CudaIsInitialised(const std::string& driver) {
  void* handle = dlopen(driver.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  int count = 0;
  const bool answers = Call(handle, "cuDeviceGetCount", &count) == kSuccess;
  dlclose(handle);
  return answers;
}

Gpus ProbeGpus(const std::string& driver) {
  // Loading the driver is safe before a fork. It is never unloaded, because it
  // is not designed for that and the program may use it later.
  void* handle = dlopen(driver.c_str(), RTLD_LAZY);
  if (handle == nullptr)
    return {.note = "this machine has no GPU, or no NVIDIA driver"};

  // If this process has already initialised CUDA, a child could not use it.
  if (CudaIsInitialised(driver)) return AskDriver(handle);

  const absl::StatusOr<std::string> answer =
      RunInChild([handle] { return ToBytes(AskDriver(handle)); }, kLimit);
  if (!answer.ok()) {
    return {.note = absl::StrCat("counting them ", answer.status().message())};
  }
  return FromBytes<Gpus>(*answer).value_or(Gpus());
}

}  // namespace lockstep::internal::inline runif
