// Lists the tests of this program as JSON, for --lockstep_list.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_LISTING_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_LISTING_H_

#include <string>

#include "lockstep/harness/internal/plan/plan.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal::inline supervisor {

// Returns the tests that would run or skip, with their requirements and whether
// `machine` meets them.
std::string Listing(const Plan& plan, const Machine& machine);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_LISTING_H_
