// Which of the cases a shard runs.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SHARDS_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SHARDS_H_

#include "lockstep/harness/internal/plan/plan.h"

namespace lockstep::internal::inline supervisor {

// GoogleTest deals tests out in turn, so of two shards one would get all the
// small cases of World(2, 8) and the other all the large ones. This deals
// again, and gives each shard its share of each kind of case. Only names count:
// a size or a requirement may differ between the shards' machines, and shards
// that disagree would lose tests.
//
// Call it once GoogleTest has filtered its tests.
void EvenOutShards(const Plan& plan);

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_SHARDS_H_
