// Makes a failed assertion in a launched worker, and what the checker finds
// there, fail the test that launched it.

#ifndef LOCKSTEP_HARNESS_INTERNAL_RANK_LAUNCHED_WORKERS_H_
#define LOCKSTEP_HARNESS_INTERNAL_RANK_LAUNCHED_WORKERS_H_

namespace lockstep::internal::inline rank {

// Does not return in a process that the launcher started.
void ServeLauncher(int argc, char** argv);

// For the launches of plain tests. A rank or a worker has its own checker to go
// by.
void CheckLaunches(bool check);

}  // namespace lockstep::internal::inline rank

#endif  // LOCKSTEP_HARNESS_INTERNAL_RANK_LAUNCHED_WORKERS_H_
