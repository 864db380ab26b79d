// A fake of NVIDIA's driver, which these environment variables control:
//
//   FAKE_GPUS            One character for each device: a digit for its compute
//                        capability, or "m" for a MIG slice of one shared card.
//                        It may also be "error" or "crash".
//   FAKE_DRIVER_VERSION  The driver's version of CUDA, such as 12090.
//   FAKE_CAPTURE         If it is set, every stream is capturing a CUDA graph.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

constexpr int kNotInitialised = 3;
constexpr int kNoDevice = 100;
constexpr int kDriverMismatch = 803;
constexpr int kComputeCapabilityMajor = 75;

pid_t initialised_by = 0;

std::string_view Gpus() {
  const char* gpus = std::getenv("FAKE_GPUS");
  return gpus == nullptr ? "" : gpus;
}

// As with the real driver, all calls fail in a fork of an initialised process.
int State() { return initialised_by == getpid() ? 0 : kNotInitialised; }

int CardOf(int device) { return Gpus().at(device) == 'm' ? 99 : device; }

}  // namespace

extern "C" {

int cuInit(unsigned /*flags*/) {
  if (Gpus() == "crash") raise(SIGKILL);
  if (Gpus() == "error") return kDriverMismatch;
  if (Gpus().empty()) return kNoDevice;
  if (initialised_by == 0) initialised_by = getpid();
  return State();
}

int cuDeviceGetCount(int* count) {
  if (State() == 0) *count = static_cast<int>(Gpus().size());
  return State();
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return State();
}

int cuDeviceGetUuid_v2(char* uuid, int device) {
  uuid[15] = static_cast<char>(device);
  return State();
}

int cuDeviceGetUuid(char* uuid, int device) {
  return cuDeviceGetUuid_v2(uuid, CardOf(device));
}

int cuDeviceGetPCIBusId(char* id, int size, int device) {
  std::snprintf(id, size, "0000:%02x:00.0", CardOf(device));
  return State();
}

int cuDriverGetVersion(int* version) {
  const char* value = std::getenv("FAKE_DRIVER_VERSION");
  *version = value == nullptr
                 ? 99000
                 : static_cast<int>(std::strtol(value, nullptr, 10));
  return 0;
}

// This one belongs to the CUDA runtime.
int cudaRuntimeGetVersion(int* version) {
  *version = 13020;
  return 0;
}

int cuStreamIsCapturing(void* /*stream*/, int* status) {
  *status = std::getenv("FAKE_CAPTURE") == nullptr ? 0 : 1;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == kComputeCapabilityMajor) *value = Gpus().at(device) - '0';
  return State();
}

}  // extern "C"
