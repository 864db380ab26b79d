// Makes a failed assertion in a launched worker, and what the checker finds
// there, fail the test that launched it.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_LAUNCHED_WORKERS_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_LAUNCHED_WORKERS_H_

namespace lockstep::internal::inline rank {

// Installs the TestBridge, and calls InitLauncher() if the program has the
// launcher. Does not return in a process that the launcher started.
void ServeLauncher(int argc, char** argv);

// Sets whether the launches of plain tests are checked. A launch from a rank or
// a worker is checked if that process itself is.
void CheckLaunches(bool check);

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_LAUNCHED_WORKERS_H_
