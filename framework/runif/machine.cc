#include "lockstep/runif/machine.h"

#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "absl/base/no_destructor.h"
#include "lockstep/runif/internal/gpu_probe.h"

namespace lockstep {
namespace {

const Machine* described_machine = nullptr;

// Looks for the sanitizers' symbols at run time, because this file may be built
// with different flags than the test.
std::set<Sanitizer> LinkedSanitizers() {
  const auto linked = [](const char* symbol) {
    return dlsym(RTLD_DEFAULT, symbol) != nullptr;
  };
  std::set<Sanitizer> found;
  if (linked("__asan_init")) found.insert(Sanitizer::kAddress);
  if (linked("__msan_init")) found.insert(Sanitizer::kMemory);
  if (linked("__tsan_init")) found.insert(Sanitizer::kThread);
  if (linked("__ubsan_handle_add_overflow")) {
    found.insert(Sanitizer::kUndefined);
  }
  return found;
}

// The result is cached for each value of CUDA_VISIBLE_DEVICES, because a rank
// inherits its supervisor's cache but sees only the GPUs of its lease.
const internal::Gpus& VisibleGpus() {
  static std::mutex mutex;
  static absl::NoDestructor<
      std::map<std::optional<std::string>, internal::Gpus>>
      by_variable;
  std::optional<std::string> variable;
  if (const char* value = std::getenv("CUDA_VISIBLE_DEVICES")) variable = value;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = by_variable->try_emplace(variable);
  if (is_new) entry->second = internal::ProbeGpus();
  return entry->second;
}

}  // namespace

Machine ThisMachine() {
  if (described_machine != nullptr) return *described_machine;

  Machine machine = internal::KnownFacts();
  machine.sanitizers = LinkedSanitizers();
  if (machine.libtorch && !machine.features.contains(Feature::kCuda)) {
    machine.gpu_note = "this build has no CUDA";
    return machine;
  }
  const internal::Gpus& gpus = VisibleGpus();
  machine.gpus = gpus.count;
  machine.gpu_note = gpus.note;
  machine.gpu_bf16 = gpus.bf16;
  machine.gpu_uuids = gpus.uuids;
  return machine;
}

ScopedMachine::ScopedMachine(Machine machine)
    : machine_(std::move(machine)),
      outer_(std::exchange(described_machine, &machine_)) {}

ScopedMachine::~ScopedMachine() { described_machine = outer_; }

Platform internal::ThisPlatform() {
  return (described_machine != nullptr ? *described_machine : KnownFacts())
      .platform;
}

Machine& internal::KnownFacts() {
  static absl::NoDestructor<Machine> facts;
  return *facts;
}

}  // namespace lockstep
