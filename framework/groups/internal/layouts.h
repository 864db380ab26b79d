// Finds the layouts that a backend would silently get wrong.

#ifndef LOCKSTEP_GROUPS_INTERNAL_LAYOUTS_H_
#define LOCKSTEP_GROUPS_INTERNAL_LAYOUTS_H_

#include <string>

#include "lockstep/groups/internal/request.h"

namespace lockstep::internal::inline groups {

// Describes the first such tensor, or returns nothing. Also notes in the call
// the order of elements that its peers must share.
std::string CheckLayouts(Request& request);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_LAYOUTS_H_
