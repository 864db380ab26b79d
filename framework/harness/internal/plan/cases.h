// The test cases that a World stands for.

#ifndef LOCKSTEP_HARNESS_INTERNAL_PLAN_CASES_H_
#define LOCKSTEP_HARNESS_INTERNAL_PLAN_CASES_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/harness/world.h"
#include "lockstep/runif/machine.h"
#include "lockstep/runif/requirement.h"

namespace lockstep::internal::inline plan {

struct CaseShape {
  std::string suffix;  // Of the test's name: "", "/2ranks", "/2ranks/nccl".
  int size = 1;        // With `all_gpus`, the least.
  Backend backend = Backend::kGloo;
};

// "gloo"
std::string_view CaseName(Backend backend);

// Fails, with what to change, if `world` makes no sense.
absl::StatusOr<std::vector<CaseShape>> ShapesOf(const WorldOptions& world);

// What a case needs for its size and its backend. `with_libtorch` says whether
// the program has LibTorch, without which no group is connected. GPUs are
// counted for each of the `nodes`.
std::vector<Requirement> ImpliedRequirements(const WorldOptions& world,
                                             const CaseShape& shape,
                                             bool with_libtorch, int nodes = 1);

// Widens a GoogleTest filter, so that a pattern which matches the name of one
// of `split_tests` applies to all the cases that took its place.
std::string FilterForCases(std::string_view filter,
                           const std::vector<std::string>& split_tests);

}  // namespace lockstep::internal::inline plan

#endif  // LOCKSTEP_HARNESS_INTERNAL_PLAN_CASES_H_
