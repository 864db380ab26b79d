// The description of a machine and a build that requirements are judged by.
//
// To see how tests behave on a machine that you do not have, describe it in a
// main() of your own:
//
//   lockstep::Init(&argc, argv);
//   lockstep::Machine machine = lockstep::ThisMachine();
//   machine.platform = lockstep::Platform::kWindows;
//   const lockstep::ScopedMachine described(machine);
//   return RUN_ALL_TESTS();

#ifndef LOCKSTEP_RUNIF_MACHINE_H_
#define LOCKSTEP_RUNIF_MACHINE_H_

#include <array>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace lockstep {

enum class Platform { kLinux, kMacOs, kWindows };

// Parts that LibTorch can be built without.
enum class Feature { kCuda, kDistributed, kGloo, kNccl, kRpc };

enum class Sanitizer { kAddress, kMemory, kThread, kUndefined };

// Major, minor and patch.
using Version = std::array<int, 3>;

struct Machine {
  Platform platform = Platform::kLinux;

  // The GPUs that this program can use, within CUDA_VISIBLE_DEVICES.
  int gpus = 0;
  // Why there are none, if that is known.
  std::string gpu_note;
  // Whether there are GPUs, and all have bfloat16 in hardware.
  bool gpu_bf16 = false;

  // Empty if the program is linked without LibTorch.
  std::optional<Version> libtorch;
  std::set<Feature> features;

  std::set<Sanitizer> sanitizers;

  // Whether --lockstep_standalone was given.
  bool standalone = false;

  // One for each of the `gpus`. Where they are missing, as may be in a
  // description, a GPU is known by its entry in CUDA_VISIBLE_DEVICES.
  std::vector<std::string> gpu_uuids;
};

// The innermost ScopedMachine's description, or else the real one. The first
// call may count GPUs. That happens in a child process, takes at most 30 s and
// leaves CUDA uninitialised in the caller.
Machine ThisMachine();

// Replaces what ThisMachine() returns while it lives. Tests' requirements are
// judged once, as RUN_ALL_TESTS() starts. Not thread-safe.
class ScopedMachine {
 public:
  explicit ScopedMachine(Machine machine);
  ScopedMachine(const ScopedMachine&) = delete;
  ScopedMachine& operator=(const ScopedMachine&) = delete;
  ~ScopedMachine();

 private:
  const Machine machine_;
  const Machine* const outer_;
};

namespace internal::inline runif {

// Where higher layers enter what they know of the real machine: LibTorch's
// version and features, and `standalone`.
Machine& KnownFacts();

// As ThisMachine().platform, without counting GPUs.
Platform ThisPlatform();

}  // namespace internal::inline runif
}  // namespace lockstep

#endif  // LOCKSTEP_RUNIF_MACHINE_H_
