// The ranks that a test runs on.
//
//   World(2)                    one case, `Suite.Name`
//   World(2, 3)                 `Suite.Name/2ranks` and `Suite.Name/3ranks`
//   World(2).Backends(Backend::kGloo, Backend::kNccl)
//                               `Suite.Name/gloo` and `Suite.Name/nccl`
//   World(2).Then(3)            one case, which runs on 2 ranks and then on 3
//   World::AllGpus(2)           one case, with a rank per GPU
//   World(4).Timeout(absl::Seconds(5)).Env("MODE", "fast")
//
// A World only describes a test, so its methods neither block nor communicate.
// An invalid one, such as World(0), fails its test with an error message.

#ifndef LOCKSTEP_HARNESS_WORLD_H_
#define LOCKSTEP_HARNESS_WORLD_H_

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/failure_kind.h"
#include "lockstep/check/nccl_mode.h"
#include "lockstep/faults/fault.h"
#include "lockstep/runif/requirement.h"

namespace lockstep {

inline constexpr int kMaxWorldSize = 1024;

enum class Backend {
  kGloo,        // Gloo, with tensors on the CPU. Case name: "gloo".
  kNccl,        // NCCL, with a GPU per rank. Case name: "nccl".
  kGlooOneGpu,  // Gloo, with all ranks on GPU 0. Case name: "gloo_one_gpu".
  // NCCL's behavior, with tensors on the CPU. A program that may hang on NCCL
  // fails. Case name: "nccl_on_cpu".
  kNcclOnCpu,
  kNcclOneGpu,  // NCCL, with all ranks on GPU 0. Case name: "nccl_one_gpu".
};

namespace internal::inline harness {

// The names of the backends in cases and flags, in the order of the enum.
inline constexpr std::string_view kBackendNames[] = {
    "gloo", "nccl", "gloo_one_gpu", "nccl_on_cpu", "nccl_one_gpu"};

// Returns the backend's part of a case's name, such as "gloo".
inline std::string_view CaseName(Backend backend) {
  return kBackendNames[static_cast<int>(backend)];
}

inline bool UsesGpus(Backend backend) {
  return backend != Backend::kGloo && backend != Backend::kNcclOnCpu;
}

inline bool IsRealNccl(Backend backend) {
  return backend == Backend::kNccl || backend == Backend::kNcclOneGpu;
}

inline constexpr int kMaxSchedules = 1000000;

struct ExpectedFailure {
  std::vector<FailureKind> kinds;
  std::vector<std::string> texts;
};

struct WorldOptions {
  std::vector<int64_t> sizes;
  bool all_gpus = false;             // If so, `sizes` holds the minimum size.
  std::vector<int64_t> later_sizes;  // Those of the phases after the first.
  std::vector<Backend> backends = {Backend::kGloo};
  NcclMode nccl_mode = NcclMode::kLazyAndEager;
  absl::Duration timeout = absl::Seconds(60);
  std::vector<Requirement> requirements;
  std::vector<std::pair<std::string, std::string>> variables;
  bool group = true;
  int threads = 1;
  bool spawn = false;
  std::optional<ExpectedFailure> failure;
  // What replaces `failure` on some backends. The last entry for one counts.
  std::vector<std::pair<Backend, std::optional<ExpectedFailure>>> exceptions;
  std::vector<PlannedFault> faults;
  std::vector<int> expected_deaths;
  int schedules = 0;
  bool reuse = false;
  bool same_seed = false;
};

// Returns the size of each phase of a case that begins with `size` ranks.
std::vector<int64_t> PhaseSizes(int64_t size, const WorldOptions& world);

// Returns how a test must fail on `backend`, or nullopt if it must pass.
const std::optional<ExpectedFailure>& FailureOn(Backend backend,
                                                const WorldOptions& world);

}  // namespace internal::inline harness

// Each option returns a modified copy, so one world can be the base of several.
class [[nodiscard]] World {
 public:
  template <std::integral... Sizes>
  explicit World(Sizes... sizes)
      : options_{.sizes = {static_cast<int64_t>(sizes)...}} {}
  explicit World(const std::vector<int>& sizes);

  // Runs one rank for each GPU, on NCCL. The test is skipped if there are fewer
  // than `at_least`. The case has the same name on every machine.
  static World AllGpus(int at_least = 1);

  // Adds a phase. Once all ranks have passed and exited, the test runs again in
  // `size` fresh processes, with the same SharedDir() and the next Phase().
  // Each phase has the whole Timeout(). A world has at most 64 phases.
  World Then(int64_t size) const;

  // Runs one case for each backend. A case is skipped if the GPUs that it needs
  // are missing.
  template <std::same_as<Backend>... More>
  World Backends(Backend first, More... more) const {
    World world = *this;
    world.options_.backends = {first, more...};
    return world;
  }

  // Says how Group() and NewGroup() are connected on the NCCL backends. By
  // default a program must be safe in both modes on kNcclOnCpu, and real NCCL
  // is eager.
  World NcclMode(lockstep::NcclMode mode) const;

  // Skips the test unless all requirements are met, including those from
  // earlier calls.
  template <std::convertible_to<Requirement>... Requirements>
  World RunIf(Requirements... requirements) const {
    World world = *this;
    (world.options_.requirements.emplace_back(std::move(requirements)), ...);
    return world;
  }

  // Sets the time limit for set-up, body and teardown together, counted from
  // when the ranks are connected. The default is 60 s.
  World Timeout(absl::Duration timeout) const;

  // Sets an environment variable in every rank, overriding any value that
  // Lockstep would set. A variable that a library reads as it loads takes
  // effect only with Spawn().
  World Env(std::string name, std::string value) const;

  // Leaves Group() unconnected, for code that connects by itself or not at all.
  World NoGroup() const;

  // Sets the number of LibTorch's compute threads in each rank. The default is
  // 1.
  World Threads(int count) const;

  // Starts the random number generators of all ranks from Seed(), so that all
  // draw the same numbers. By default each rank draws its own, as separate
  // processes do.
  World SameSeed() const;

  // Executes the binary again for each rank. This is slower than forking, but
  // reveals bugs that forking hides, because the ranks get different
  // addresses.
  World Spawn() const;

  // Lets a case reuse the ranks and the group of the previous case, if that is
  // in the same suite, has the same kind of world and did not fail. This saves
  // creating a CUDA context and a communicator, but global state carries over
  // between the cases. Environments and SetUpTestSuite() run only once in such
  // ranks.
  World ReuseRanks() const;

  // Inverts the verdict: the test passes only if it fails, all causes of the
  // failure are of this kind, and the report contains each of the `texts`.
  //
  //   World(2).FailsWith(FailureKind::kDeadlock, {"waiting for rank 1"})
  //
  // If the checker is off, a test that expects one of the checker's kinds is
  // skipped.
  World FailsWith(FailureKind kind, std::vector<std::string> texts = {}) const;

  // Like FailsWith(), but each cause may be of any of the `kinds`.
  World FailsWithAnyOf(std::vector<FailureKind> kinds,
                       std::vector<std::string> texts = {}) const;

  // These two give the verdict on some backends, in place of that on the
  // others. They add no case, and also hold under --lockstep_backend.
  //
  //   World(2).FailsOn({Backend::kNcclOnCpu}, FailureKind::kDeadlock)
  World FailsOn(const std::vector<Backend>& backends, FailureKind kind,
                const std::vector<std::string>& texts = {}) const;
  World PassesOn(const std::vector<Backend>& backends) const;

  // Adds faults to inject (see fault.h), at most 64 in total. If the checker is
  // off, a test with a fault that refers to a call is skipped.
  template <std::same_as<Fault>... More>
  World Inject(const Fault& first, const More&... more) const {
    World world = *this;
    world.options_.faults.insert(
        world.options_.faults.end(),
        {first.internal_plan(), more.internal_plan()...});
    return world;
  }

  // Expects `rank` to crash or exit by itself, between the start of its set-up
  // and its verdict, in the first phase. The other ranks continue, as after
  // Fault::Kill().
  World ExpectDeath(int rank) const;

  // After a normal run, runs the test again under this many schedules that hold
  // ranks back, and then once with spawned ranks, until one run fails.
  // --lockstep_explore overrides the number.
  World Explore(int schedules) const;

  // For Lockstep's own use.
  const internal::WorldOptions& internal_options() const { return options_; }

 private:
  // Returns a copy in which `option` has `value`.
  template <typename T>
  World With(T internal::WorldOptions::* option, T value) const;

  internal::WorldOptions options_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_HARNESS_WORLD_H_
