// The ranks on all nodes of a cluster, as the first node sees them.

#ifndef LOCKSTEP_HARNESS_CLUSTER_CREW_H_
#define LOCKSTEP_HARNESS_CLUSTER_CREW_H_

#include <memory>

#include "absl/status/statusor.h"
#include "lockstep/harness/crew.h"
#include "lockstep/harness/host.h"
#include "lockstep/harness/meeting.h"

namespace lockstep::internal {

// `host` and `nodes` have one crew at a time, and must outlive it.
absl::StatusOr<std::unique_ptr<Crew>> MakeClusterCrew(Host& host, Nodes& nodes,
                                                      int world_size,
                                                      bool check);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_CLUSTER_CREW_H_
