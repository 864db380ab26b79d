#include "lockstep/runif/internal/gpu_probe.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <optional>
#include <set>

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
using Uuid = std::array<char, 16>;

constexpr int kFirstCapabilityWithBf16 = 8;
constexpr absl::Duration kLimit = absl::Seconds(30);

template <typename... Arguments>
int Call(void* driver, const char* name, Arguments... arguments) {
  const auto function =
      reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  return function == nullptr ? -1 : function(arguments...);
}

// Returns the UUID of a device as CUDA_VISIBLE_DEVICES takes it. For a MIG
// slice, the older of these two functions gives that of the whole card.
std::optional<std::string> UuidOf(void* driver, int device) {
  Uuid own = {};
  if (Call(driver, "cuDeviceGetUuid_v2", own.data(), device) != kSuccess)
    return std::nullopt;
  Uuid card = own;
  Call(driver, "cuDeviceGetUuid", card.data(), device);
  std::string text = absl::BytesToHexString({own.data(), own.size()});
  for (const size_t end_of_part : {20, 16, 12, 8})
    text.insert(end_of_part, "-");
  return (own == card ? "GPU-" : "MIG-") + text;
}

// Returns a sentence if the driver cannot run the program's CUDA runtime. Any
// driver of the runtime's major version can.
std::optional<std::string> WhyTooOld(void* driver) {
  constexpr int kMajor = 1000;  // 12.8 is 12080.
  int has = 0;
  int needs = 0;
  if (Call(driver, "cuDriverGetVersion", &has) != kSuccess ||
      Call(RTLD_DEFAULT, "cudaRuntimeGetVersion", &needs) != kSuccess ||
      has / kMajor >= needs / kMajor) {
    return std::nullopt;
  }
  return absl::StrCat("the NVIDIA driver is for CUDA ", has / kMajor,
                      ", and this build needs one for CUDA ", needs / kMajor);
}

Gpus AskDriver(void* driver) {
  int devices = 0;
  int result = Call(driver, "cuInit", 0U);
  if (result == kSuccess) {
    result = Call(driver, "cuDeviceGetCount", &devices);
  }
  if (result != kSuccess && result != kErrorNoDevice) {
    return {.note = absl::StrCat("the CUDA driver gave error ", result)};
  }
  if (devices == 0) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible == nullptr) return {.note = "this machine has no GPU"};
    return {
        .note = absl::StrCat(
            "this machine has no GPU within CUDA_VISIBLE_DEVICES=", visible)};
  }
  if (const std::optional<std::string> why = WhyTooOld(driver))
    return {.note = *why};

  Gpus gpus{.bf16 = true};
  std::set<std::string> cards;
  for (int i = 0; i < devices; ++i) {
    int device = 0;
    int major = 0;
    Call(driver, "cuDeviceGet", &device, i);
    // NCCL refuses two ranks with one bus id, so the MIG slices of a card count
    // as one GPU.
    std::array<char, 32> bus = {};
    if (Call(driver, "cuDeviceGetPCIBusId", bus.data(), int{bus.size()},
             device) == kSuccess &&
        !cards.insert(bus.data()).second) {
      continue;
    }
    ++gpus.count;
    Call(driver, "cuDeviceGetAttribute", &major, kComputeCapabilityMajor,
         device);
    gpus.bf16 = gpus.bf16 && major >= kFirstCapabilityWithBf16;
    if (const std::optional<std::string> uuid = UuidOf(driver, device))
      gpus.uuids.push_back(*uuid);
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
