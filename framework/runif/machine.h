// Describes the machine and the build against which requirements are checked.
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
  // Why there are no GPUs, if that is known.
  std::string gpu_note;
  // Whether there are GPUs, and all have bfloat16 in hardware.
  bool gpu_bf16 = false;

  // Empty if the program is linked without LibTorch.
  std::optional<Version> libtorch;
  std::set<Feature> features;

  std::set<Sanitizer> sanitizers;

  // Whether --lockstep_standalone was given.
  bool standalone = false;

  // One UUID for each of the `gpus`. A description may leave them out, and a
  // GPU is then identified by its entry in CUDA_VISIBLE_DEVICES.
  std::vector<std::string> gpu_uuids;
};

// Returns the description in the innermost ScopedMachine, or else that of the
// real machine. Any process may call it. The first call may count GPUs, which
// happens in a child process, takes at most 30 s and leaves CUDA uninitialised
// in the caller.
Machine ThisMachine();

// Replaces what ThisMachine() returns while it lives. The requirements of tests
// are checked once, when RUN_ALL_TESTS() starts. This class is not thread-safe.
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

// The facts about the real machine that higher layers fill in: LibTorch's
// version and features, and `standalone`.
Machine& KnownFacts();

// Returns ThisMachine().platform, without counting GPUs.
Platform ThisPlatform();

}  // namespace internal::inline runif
}  // namespace lockstep

#endif  // LOCKSTEP_RUNIF_MACHINE_H_
