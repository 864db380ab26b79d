// Conditions under which a test runs; otherwise it is skipped with the reason.
//
//   DIST_TEST(Fsdp, Trains, World(2).RunIf(MinGpus(2), MinLibTorch("2.12"))) {}
//   TEST_IF(Paths, UseSlashes, SkipOn(Platform::kWindows)) {}
//
// A bad argument throws std::invalid_argument, which fails the test.

#ifndef LOCKSTEP_RUNIF_REQUIREMENT_H_
#define LOCKSTEP_RUNIF_REQUIREMENT_H_

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/runif/machine.h"

namespace lockstep {

// Says what a machine lacks, as in "needs 2 GPUs, found 0", or nothing.
using Requirement = std::function<std::optional<std::string>(const Machine&)>;

Requirement MinGpus(int count);

// GPUs, all of which have bfloat16 in hardware.
Requirement GpuBf16();

Requirement OnlyOn(Platform platform);
Requirement SkipOn(Platform platform);

// A LibTorch that was built with `feature`.
Requirement BuiltWith(Feature feature);

// Versions are written "2", "2.12" or "2.12.1". A suffix such as "+cu130" is
// ignored.
Requirement MinLibTorch(std::string_view version);
Requirement LibTorchBelow(std::string_view version);

// A build without any sanitizer, without that one, or with that one.
Requirement NoSanitizer();
Requirement NoSanitizer(Sanitizer sanitizer);
Requirement WithSanitizer(Sanitizer sanitizer);

// Only when --lockstep_standalone is given.
Requirement Standalone();

// A condition of your own. `need` completes "needs ...". `holds` is called
// once, in the supervisor, before any rank starts.
Requirement Predicate(std::string need, std::function<bool()> holds);
Requirement Predicate(std::string need,
                      std::function<bool(const Machine&)> holds);

// What `machine` lacks of `requirements`, in their order, each reason once.
std::vector<std::string> Unmet(const std::vector<Requirement>& requirements,
                               const Machine& machine);

}  // namespace lockstep

#endif  // LOCKSTEP_RUNIF_REQUIREMENT_H_
