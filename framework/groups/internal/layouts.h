// Finds the layouts that a backend would silently get wrong.

#ifndef LOCKSTEP_GROUPS_INTERNAL_LAYOUTS_H_
#define LOCKSTEP_GROUPS_INTERNAL_LAYOUTS_H_

#include <string>

#include "lockstep/groups/internal/request.h"

namespace lockstep::internal::inline groups {

// Describes the first tensor with such a layout, or returns "" if there is
// none. Also sets the call's `signature.order`, which its peers must match.
std::string CheckLayouts(Request& request);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_LAYOUTS_H_
