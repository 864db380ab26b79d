// A fake of NVIDIA's driver, which these environment variables control:
//
//   FAKE_GPUS            One character for each device: a digit for its compute
//                        capability, or "m" for a MIG slice of one shared card.
//                        It may also be "error" or "crash".
//   FAKE_DRIVER_VERSION  The driver's version of CUDA, such as 12090.
//   FAKE_CAPTURE         If it is set, every stream is capturing the CUDA graph
//                        with that number.
//
// FakeLaunchGraph() queues a graph. The device runs it only when the program
// synchronizes, as a slow GPU would.

#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

namespace {

constexpr int kNotInitialised = 3;
constexpr int kNoDevice = 100;
constexpr int kDriverMismatch = 803;
constexpr int kComputeCapabilityMajor = 75;

pid_t initialised_by = 0;

// The host functions of each graph, with their arguments.
std::map<uint64_t, std::vector<std::pair<void (*)(void*), void*>>> graphs;
std::vector<uint64_t> launched;

// Returns 0 unless a graph is being captured.
uint64_t CapturedGraph() {
  const char* number = std::getenv("FAKE_CAPTURE");
  return number == nullptr ? 0 : std::strtoull(number, nullptr, 10);
}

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

int cuStreamGetCaptureInfo(void* /*stream*/, int* status, uint64_t* id) {
  *id = CapturedGraph();
  *status = *id == 0 ? 0 : 1;
  return 0;
}

int cuLaunchHostFunc(void* /*stream*/, void (*function)(void*), void* data) {
  graphs[CapturedGraph()].emplace_back(function, data);
  return 0;
}

void FakeLaunchGraph(uint64_t graph) { launched.push_back(graph); }

int cuCtxSynchronize() {
  for (const uint64_t graph : std::exchange(launched, {})) {
    for (const auto& [function, data] : graphs[graph]) function(data);
  }
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == kComputeCapabilityMajor) *value = Gpus().at(device) - '0';
  return State();
}

}  // extern "C"
