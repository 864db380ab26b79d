// The tests of this program as JSON, for --lockstep_list.

#ifndef LOCKSTEP_HARNESS_LISTING_H_
#define LOCKSTEP_HARNESS_LISTING_H_

#include <string>

#include "lockstep/harness/plan.h"
#include "lockstep/runif/machine.h"

namespace lockstep::internal {

// Those that would run or skip, with their requirements as `machine` meets
// them.
std::string Listing(const Plan& plan, const Machine& machine);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_LISTING_H_
