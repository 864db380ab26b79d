// Finds the processes that ranks have left running.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_LEAKS_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_LEAKS_H_

#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/harness/internal/supervisor/verdict/test_record.h"
#include "lockstep/internal/process/fork_server.h"

namespace lockstep::internal::inline processes {

// Call this once all ranks have ended. The processes that are left get half a
// second to end by themselves. `ranks` maps each rank to its process id.
absl::StatusOr<std::vector<Leak>> FindLeaks(ForkServer& server,
                                            const std::map<int, pid_t>& ranks);

}  // namespace lockstep::internal::inline processes

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_PROCESSES_LEAKS_H_
