// Finds the processes that ranks have left running.

#ifndef LOCKSTEP_HARNESS_LEAKS_H_
#define LOCKSTEP_HARNESS_LEAKS_H_

#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/harness/record.h"
#include "lockstep/process/fork_server.h"

namespace lockstep::internal {

// Call it when all ranks have ended. Gives what is left half a second to end by
// itself.
absl::StatusOr<std::vector<Leak>> FindLeaks(ForkServer& server,
                                            const std::map<int, pid_t>& ranks);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_LEAKS_H_
