// What the checker can learn about a backend that it wraps.

#ifndef LOCKSTEP_GROUPS_INTERNAL_BACKEND_FACTS_H_
#define LOCKSTEP_GROUPS_INTERNAL_BACKEND_FACTS_H_

#include <string>

#include "lockstep/check/nccl_mode.h"
#include "lockstep/groups/internal/request.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"

namespace lockstep::internal::inline groups {

Family FamilyOf(const c10d::Backend& backend);

NcclMode ModeOf(const c10d::Backend& backend, bool connected_eagerly);

// Whether the backend's options have a timeout of at most kLongestOwnTimeout.
bool HasShortTimeout(c10d::Backend& backend);

// Returns the group's name in the backend's options, or "" if it has none.
std::string NameInOptions(c10d::Backend& backend);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_BACKEND_FACTS_H_
