// Decides which cases a shard runs.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SHARDS_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SHARDS_H_

#include "lockstep/harness/internal/plan/plan.h"

namespace lockstep::internal::inline supervisor {

// Reassigns the cases so that each shard gets about as many of each kind, such
// as "/8ranks", as the others. GoogleTest assigns tests round-robin, so of two
// shards one would get all the small cases of World(2, 8), and the other all
// the large ones. Only names are considered, because sizes and requirements may
// differ between the shards' machines, and shards that disagreed would lose
// tests.
//
// Call this once GoogleTest has filtered its tests.
void EvenOutShards(const Plan& plan);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SHARDS_H_
