// Conditions for running a test. If one is not met, the test is skipped with
// the reason.
//
//   DIST_TEST(Fsdp, Trains, World(2).RunIf(MinGpus(2), MinLibTorch("2.12"))) {}
//   TEST_IF(Paths, UseSlashes, SkipOn(Platform::kWindows)) {}
//
// The supervisor checks requirements before any rank starts. An invalid
// argument throws std::invalid_argument, which fails the test.

#ifndef LOCKSTEP_RUNIF_REQUIREMENT_H_
#define LOCKSTEP_RUNIF_REQUIREMENT_H_

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "lockstep/runif/machine.h"

namespace lockstep {

namespace internal::inline runif {

// What a requirement is about, as --lockstep_require, --lockstep_select and
// --lockstep_list use it.
struct Demand {
  std::string topic = "predicate";  // One of kTopics.
  std::string need;                 // Completes "needs ...". May be empty.
  int gpus = 0;
};

inline constexpr std::string_view kTopics[] = {
    "gpus",        "standalone", "platform", "sanitizer", "libtorch", "cuda",
    "distributed", "gloo",       "nccl",     "rpc",       "predicate"};

}  // namespace internal::inline runif

// A function that returns what a machine lacks, such as "needs 2 GPUs, found
// 0", or nullopt if it lacks nothing. Any function with that signature converts
// to a Requirement.
class Requirement {
 public:
  using Check = std::function<std::optional<std::string>(const Machine&)>;

  template <typename Function>
    requires(!std::is_same_v<Function, Requirement> &&
             std::is_constructible_v<Check, Function>)
  // NOLINTNEXTLINE(google-explicit-constructor): as std::function does.
  Requirement(Function check) : check_(std::move(check)) {}

  std::optional<std::string> operator()(const Machine& machine) const {
    return check_(machine);
  }

  // For Lockstep's own use.
  Requirement(internal::Demand demand, Check check)
      : demand_(std::move(demand)), check_(std::move(check)) {}
  const internal::Demand& internal_demand() const { return demand_; }

 private:
  internal::Demand demand_;
  Check check_;
};

// Requires `count` GPUs. The ranks of a distributed test see only that many,
// and no other Lockstep test uses them meanwhile. On a cluster the count is per
// node.
Requirement MinGpus(int count);

// Requires GPUs that all support bfloat16 in hardware.
Requirement GpuBf16();

Requirement OnlyOn(Platform platform);
Requirement SkipOn(Platform platform);

// Requires a LibTorch that was built with `feature`.
Requirement BuiltWith(Feature feature);

// Versions are written "2", "2.12" or "2.12.1". A suffix such as "+cu130" is
// ignored.
Requirement MinLibTorch(std::string_view version);
Requirement LibTorchBelow(std::string_view version);

// These require a build without any sanitizer, without the given one, or with
// the given one.
Requirement NoSanitizer();
Requirement NoSanitizer(Sanitizer sanitizer);
Requirement WithSanitizer(Sanitizer sanitizer);

// Runs the test only if --lockstep_standalone is given.
Requirement Standalone();

// A condition of your own. `need` completes "needs ...". `holds` is called
// once, in the supervisor, before any rank starts.
Requirement Predicate(std::string need, std::function<bool()> holds);
Requirement Predicate(std::string need,
                      std::function<bool(const Machine&)> holds);

}  // namespace lockstep

#endif  // LOCKSTEP_RUNIF_REQUIREMENT_H_
