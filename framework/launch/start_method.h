// The ways to start a worker.

#ifndef LOCKSTEP_LAUNCH_START_METHOD_H_
#define LOCKSTEP_LAUNCH_START_METHOD_H_

#include <string_view>
#include <vector>

namespace lockstep {

enum class StartMethod {
  // Each worker is a new run of the program. It inherits nothing by accident,
  // and takes as long to start as the program does.
  kSpawn,
  // Each worker is a copy of the caller, without the caller's other threads.
  // Refused once the caller has initialised CUDA.
  kFork,
  // Each worker is a copy of a server, which is a new run of the program. The
  // first launch starts the server, and it ends with the caller.
  kForkServer,
};

// "spawn", "fork" or "forkserver".
std::string_view NameOf(StartMethod method);

// The reverse, in any letter case and with any spaces, hyphens or underscores.
// Throws std::invalid_argument.
StartMethod ParseStartMethod(std::string_view name);

// Those that ThisMachine()'s platform has.
std::vector<StartMethod> AvailableStartMethods();

namespace internal::inline launch {

// Throws std::invalid_argument if the platform lacks `method`.
void RequireAvailable(StartMethod method);

}  // namespace internal::inline launch
}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCH_START_METHOD_H_
