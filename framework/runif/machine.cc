#include "lockstep/runif/machine.h"

#include <dlfcn.h>

#include <utility>

#include "absl/base/no_destructor.h"
#include "lockstep/runif/gpu_probe.h"

namespace lockstep {
namespace {

const Machine* described_machine = nullptr;

// Asks the running program, as this file may be built with other flags than
// the test.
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

}  // namespace

Machine ThisMachine() {
  if (described_machine != nullptr) return *described_machine;

  Machine machine = internal::KnownFacts();
  machine.sanitizers = LinkedSanitizers();
  if (machine.libtorch && !machine.features.contains(Feature::kCuda)) {
    machine.gpu_note = "this build has no CUDA";
    return machine;
  }
  static const absl::NoDestructor<internal::Gpus> gpus(internal::ProbeGpus());
  machine.gpus = gpus->count;
  machine.gpu_note = gpus->note;
  machine.gpu_bf16 = gpus->bf16;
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
