// Runs a function on several ranks, each in a new process.
//
//   double Work(const lockstep::Worker& worker, at::Tensor data, int rounds) {
//     std::vector<at::Tensor> sum = {data[worker.rank()].clone()};
//     worker.group()->allreduce(sum)->wait();
//     return sum[0].item<double>();
//   }
//
//   int main(int argc, char** argv) {
//     lockstep::InitLauncher(argc, argv);
//     const lockstep::Launcher launcher({.ranks = 4});
//     std::vector<double> results = launcher.Run(Work, at::rand({4}), 10);
//   }
//
// Parameters and results must be types that travel. Any other is a compile
// error. These do:
// - numbers, enums, durations, devices, strings and paths;
// - standard and Abseil containers, pairs, tuples, optionals and variants;
// - structs of up to 20 public fields, without a base or a constructor;
// - pointers to functions, which travel as a place in the program's file;
// - modules and other objects in a Portable: see portable.h;
// - dense tensors, without their gradients and history.
//
// A tensor among the arguments must be on the CPU. Its whole storage moves to
// shared memory, where the parent and all workers see each other's writes. That
// is its only copy, and raw pointers into it become invalid. A tensor in a
// result comes back as a copy on the CPU, unless it is shared already.
//
// Workers have the parent's environment variables, working directory, stdout,
// stderr and global state (see snapshot.h), and torchrun's environment
// variables for their rank. They, and all processes that they start, end with
// the launch or when the parent dies.
//
// Needs neither GoogleTest nor the harness. In a test, an assertion that fails
// in a worker fails the test, and the checker sees the calls in the workers'
// group as it sees those in Group(). In a launch on several nodes it finds only
// what one worker shows by itself, such as a race.

#ifndef LOCKSTEP_LAUNCH_LAUNCHER_H_
#define LOCKSTEP_LAUNCH_LAUNCHER_H_

#include <filesystem>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/cluster/cluster.h"
#include "lockstep/launch/internal/call.h"
#include "lockstep/launch/launch_error.h"
#include "lockstep/launch/portable.h"
#include "lockstep/launch/shared_tensor.h"
#include "lockstep/launch/start_method.h"
#include "lockstep/launch/worker.h"

namespace lockstep {

// Make this the first call in main(), before any thread starts. In a worker it
// does not return, so what main() does later does not happen there. In a test,
// lockstep::Init() makes this call.
void InitLauncher(int argc, char** argv);

struct LaunchOptions {
  // The number of workers on this node, from 1 to 1,024.
  int ranks = 1;
  StartMethod start = StartMethod::kSpawn;

  // The GPU of each rank, for NCCL. Empty for the CPU and Gloo.
  std::vector<int> gpus;
  // LibTorch's compute threads in each worker.
  int threads = 1;

  // The time limit of the whole launch, counted from Start().
  absl::Duration timeout = absl::InfiniteDuration();
  // How long a worker waits for its peers, to connect and in each collective.
  absl::Duration group_timeout = absl::Minutes(30);

  // Leaves the device and the group alone until the worker asks for its group.
  bool connect_lazily = false;

  // For a world on several nodes. One process on each node makes the same
  // launches in the same order, and this is the caller's place among those
  // processes. From its first launch on, the first of them serves a store at
  // the master's address.
  Cluster nodes;
};

namespace internal::inline launch {

class Job;

// The part of a Launch that does not depend on the type of its results.
class Workers {
 public:
  Workers(const LaunchOptions& options, const WorkerCall& call);
  Workers(Workers&&) noexcept;
  Workers& operator=(Workers&&) noexcept;
  ~Workers();

  void Kill(int signal) const;
  std::vector<Encoded> Wait();
  const std::filesystem::path& dir() const;

 private:
  std::unique_ptr<Job> job_;
};

}  // namespace internal::inline launch

// Workers that have been started. Destroying it kills those that are left. If
// one had crashed, thrown or exited by then, before any Kill(), and Wait() was
// not called, that fails the running test. Outside a test it is printed to
// stderr.
template <typename Result>
class [[nodiscard]] Launch {
 public:
  explicit Launch(internal::Workers workers) : workers_(std::move(workers)) {}

  // Blocks until all workers are gone, and returns a std::vector of their
  // results in rank order, or nothing for a void function. If one throws,
  // crashes, exits or runs past the timeout, it stops the others and throws
  // LaunchError. Call it once.
  auto Wait() {
    const std::vector<internal::Encoded> encoded = workers_.Wait();
    if constexpr (!std::is_void_v<Result>) {
      std::vector<Result> results;
      results.reserve(encoded.size());
      for (const internal::Encoded& each : encoded) {
        results.push_back(internal::Decode<Result>(each));
      }
      return results;
    }
  }

  // Has `signal` sent to each live worker, in rank order, and does not wait for
  // that. Safe while another thread is in Wait(), and afterwards.
  void Kill(int signal) const { workers_.Kill(signal); }

  // The workers' Worker::dir().
  const std::filesystem::path& dir() const { return workers_.dir(); }

 private:
  internal::Workers workers_;
};

// Starts workers from the calling process, which is their parent and is not one
// of their ranks. Launches may follow each other and overlap, from any thread.
class Launcher {
 public:
  // Throws std::invalid_argument for options that make no sense, and for a
  // start method that the platform lacks.
  explicit Launcher(LaunchOptions options);

  // Starts `function(worker, arguments...)` on each rank, and returns a Launch
  // without waiting for it to end. It is a plain function or a lambda without
  // captures. Throws if the workers cannot be started, as when shared memory
  // runs out.
  template <typename Function, typename... Arguments>
  auto Start(Function function, Arguments&&... arguments) const {
    if constexpr (internal::RequireWorkerFunction<Function>()) {
      using Result = decltype(internal::ResultOf(+function))::type;
      return Launch<Result>(
          {options_, internal::MakeCall(
                         +function, std::forward<Arguments>(arguments)...)});
    }
  }

  // Calls Start() and then Wait(), so it blocks until the workers have ended or
  // LaunchOptions::timeout has passed.
  template <typename Function, typename... Arguments>
  auto Run(Function function, Arguments&&... arguments) const {
    if constexpr (internal::RequireWorkerFunction<Function>()) {
      return Start(function, std::forward<Arguments>(arguments)...).Wait();
    }
  }

 private:
  LaunchOptions options_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCH_LAUNCHER_H_
