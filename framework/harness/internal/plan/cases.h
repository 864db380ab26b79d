// The test cases that a World stands for.

#ifndef LOCKSTEP_HARNESS_INTERNAL_PLAN_CASES_H_
#define LOCKSTEP_HARNESS_INTERNAL_PLAN_CASES_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/harness/world.h"
#include "lockstep/runif/requirement.h"

namespace lockstep::internal::inline plan {

struct CaseShape {
  // The end of the case's name: "", "/2ranks" or "/2ranks/nccl".
  std::string suffix;
  int size = 1;  // With `all_gpus`, this is the minimum size.
  Backend backend = Backend::kGloo;
};

// Returns a shape for each size and backend. If `world` is invalid, returns an
// error that says how to fix it.
absl::StatusOr<std::vector<CaseShape>> ShapesOf(const WorldOptions& world);

// Returns the requirements that follow from a case's size and backend.
// `with_libtorch` says whether the program links LibTorch, without which no
// group is connected. The GPUs are divided among the `nodes`.
std::vector<Requirement> ImpliedRequirements(const WorldOptions& world,
                                             const CaseShape& shape,
                                             bool with_libtorch, int nodes = 1);

// Widens a GoogleTest filter, so that a pattern which matches the name of one
// of `split_tests` applies to all the cases that took its place.
std::string FilterForCases(std::string_view filter,
                           const std::vector<std::string>& split_tests);

}  // namespace lockstep::internal::inline plan

#endif  // LOCKSTEP_HARNESS_INTERNAL_PLAN_CASES_H_
