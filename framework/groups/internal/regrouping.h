// Checks the members of a new group, as ranks of the world. It also finds them
// if a backend makes the group by shrink(), merge() or reconfigure().

#ifndef LOCKSTEP_GROUPS_INTERNAL_REGROUPING_H_
#define LOCKSTEP_GROUPS_INTERNAL_REGROUPING_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/groups/internal/torch_version.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"
#include "torch/csrc/distributed/c10d/Store.hpp"
#include "torch/csrc/distributed/c10d/Types.hpp"

namespace lockstep::internal::inline groups {

// Throws std::invalid_argument unless `ranks` can be the members of `backend`.
void RequireFit(const c10d::Backend& backend, const std::string& name,
                const std::vector<int>& ranks, const Recorder& recorder);

// Returns `ranks`. If they are unknown, it refuses the call of `method`.
std::vector<int> RequireKnown(std::optional<std::vector<int>> ranks,
                              std::string_view method, Recorder& recorder);

// `excluded` holds indices into `ranks`.
std::vector<int> RanksAfterShrink(const std::vector<int>& ranks,
                                  const std::vector<int64_t>& excluded);

// Each member of a merged group writes its world rank to the group's store
// before the merge, and reads everyone's after it. RanksAfterMerge() returns
// nullopt if a member wrote none, which means that its backend is not checked.
void AnnounceMerge(c10d::Store& store, int member, int rank);
std::optional<std::vector<int>> RanksAfterMerge(c10d::Store& store, int size,
                                                bool all_have_merged);

#if LOCKSTEP_TORCH_AT_LEAST(2, 14)
// A handle for reconfigure() is opaque to the program, which passes it to the
// other members. So a checked backend adds its rank to it.
std::string HandleWithRank(const std::string& handle, int rank);

// Removes the ranks from the handles, and returns them in the order of the new
// group. Returns nullopt if a handle has no rank.
std::optional<std::vector<int>> TakeRanksFromHandles(
    c10d::ReconfigureOptions& options);
#endif

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_REGROUPING_H_
