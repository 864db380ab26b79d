// The ranks that a test runs on.
//
//   World(2)                    one case, `Suite.Name`
//   World(2, 3)                 `Suite.Name/2ranks` and `Suite.Name/3ranks`
//   World(2).Backends(Backend::kGloo, Backend::kNccl)
//                               `Suite.Name/gloo` and `Suite.Name/nccl`
//   World::AllGpus(2)           one case, with a rank per GPU
//   World(4).Timeout(absl::Seconds(5)).Env("MODE", "fast")
//
// A world that makes no sense, such as World(0), fails its test and says why.

#ifndef LOCKSTEP_HARNESS_WORLD_H_
#define LOCKSTEP_HARNESS_WORLD_H_

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/failure_kind.h"
#include "lockstep/faults/fault.h"
#include "lockstep/runif/requirement.h"

namespace lockstep {

inline constexpr int kMaxWorldSize = 1024;

enum class Backend {
  kGloo,        // Gloo, with tensors on the CPU. Case name: "gloo".
  kNccl,        // NCCL, with a GPU per rank. Case name: "nccl".
  kGlooOneGpu,  // Gloo, with all ranks on GPU 0. Case name: "gloo_one_gpu".
};

namespace internal::inline harness {

inline constexpr int kMaxSchedules = 1000000;

struct ExpectedFailure {
  std::vector<FailureKind> kinds;
  std::vector<std::string> texts;
};

struct WorldOptions {
  std::vector<int64_t> sizes;
  bool all_gpus = false;  // Then `sizes` holds the least.
  std::vector<Backend> backends = {Backend::kGloo};
  absl::Duration timeout = absl::Seconds(60);
  std::vector<Requirement> requirements;
  std::vector<std::pair<std::string, std::string>> variables;
  bool group = true;
  int threads = 1;
  bool spawn = false;
  std::optional<ExpectedFailure> failure;
  std::vector<PlannedFault> faults;
  std::vector<int> expected_deaths;
  int schedules = 0;
  bool reuse = false;
  bool same_seed = false;
};

}  // namespace internal::inline harness

// Each option returns a changed copy, so a world can be shared and varied.
class [[nodiscard]] World {
 public:
  template <std::integral... Sizes>
  explicit World(Sizes... sizes)
      : options_{.sizes = {static_cast<int64_t>(sizes)...}} {}
  explicit World(const std::vector<int>& sizes);

  // As many ranks as there are GPUs, on NCCL. Skips if there are fewer than
  // `at_least`. The case's name is the same on every machine.
  static World AllGpus(int at_least = 1);

  // One case for each backend. A case skips where its GPUs are missing.
  template <std::same_as<Backend>... More>
  World Backends(Backend first, More... more) const {
    World world = *this;
    world.options_.backends = {first, more...};
    return world;
  }

  // Skips unless all requirements are met. Adds to earlier ones.
  template <std::convertible_to<Requirement>... Requirements>
  World RunIf(Requirements... requirements) const {
    World world = *this;
    (world.options_.requirements.emplace_back(std::move(requirements)), ...);
    return world;
  }

  // The time for set-up, body and teardown together, counted from when the
  // ranks are connected. The default is 60 s.
  World Timeout(absl::Duration timeout) const;

  // Sets a variable in every rank, also one that Lockstep would set. A variable
  // that a library reads as it loads takes effect only with Spawn().
  World Env(std::string name, std::string value) const;

  // Leaves Group() unconnected, for code that connects by itself or not at all.
  World NoGroup() const;

  // LibTorch's compute threads in each rank. The default is 1.
  World Threads(int count) const;

  // Starts the random number generators of all ranks from Seed(), so that all
  // draw the same numbers. By default each rank draws its own, as separate
  // processes do.
  World SameSeed() const;

  // Executes the binary afresh for each rank. Slower than forking, and shows
  // what that hides: ranks with different addresses and hash orders.
  World Spawn() const;

  // Lets a case take over the ranks and the group of the case before it, if
  // that is of the same suite, has the same kind of world and did not fail. It
  // saves a CUDA context and a communicator, and gives up fresh global state.
  // Environments and SetUpTestSuite() run once in such ranks.
  World ReuseRanks() const;

  // Turns the verdict round: the test passes only if it fails, all its causes
  // are of this kind, and its report has each of the `texts`.
  //
  //   World(2).FailsWith(FailureKind::kDeadlock, {"waiting for rank 1"})
  //
  // With the checker off, a test that is to fail with one of its kinds skips.
  World FailsWith(FailureKind kind, std::vector<std::string> texts = {}) const;

  // The same where each cause may be of any of the `kinds`.
  World FailsWithAnyOf(std::vector<FailureKind> kinds,
                       std::vector<std::string> texts = {}) const;

  // Adds faults, at most 64 in all. See fault.h. With the checker off, a test
  // with a fault that needs a call skips.
  template <std::same_as<Fault>... More>
  World Inject(const Fault& first, const More&... more) const {
    World world = *this;
    world.options_.faults.insert(
        world.options_.faults.end(),
        {first.internal_plan(), more.internal_plan()...});
    return world;
  }

  // The rank must crash or exit by itself, between the start of its set-up and
  // its verdict. The others go on, as after Fault::Kill().
  World ExpectDeath(int rank) const;

  // After a plain run, runs the test under so many schedules that hold ranks
  // back, until one fails. --lockstep_explore replaces the number.
  World Explore(int schedules) const;

  // For Lockstep's own use.
  const internal::WorldOptions& internal_options() const { return options_; }

 private:
  internal::WorldOptions options_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_HARNESS_WORLD_H_
