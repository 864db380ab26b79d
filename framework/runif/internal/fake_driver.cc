// A fake of NVIDIA's driver for gpu_probe_test. $FAKE_GPUS has one digit for
// each GPU, which is its compute capability, or is "error" or "crash".

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

namespace {

constexpr int kNotInitialised = 3;
constexpr int kNoDevice = 100;
constexpr int kDriverMismatch = 803;
constexpr int kComputeCapabilityMajor = 75;

pid_t initialised_by = 0;

std::string_view Gpus() { return std::getenv("FAKE_GPUS"); }

// As with the real driver, all calls fail in a fork of an initialised process.
int State() { return initialised_by == getpid() ? 0 : kNotInitialised; }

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

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == kComputeCapabilityMajor) *value = Gpus().at(device) - '0';
  return State();
}

}  // extern "C"
