// The launcher's side of the checker, for a launch that a test makes. It owns
// the workers' board, and passes what they and it find on to the test.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_LAUNCH_CHECKER_H_
#define LOCKSTEP_LAUNCH_INTERNAL_LAUNCH_CHECKER_H_

#include <optional>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/board.h"
#include "lockstep/check/problem.h"
#include "lockstep/check/stuck_watch.h"
#include "lockstep/launch/internal/outcome.h"

namespace lockstep::internal::launch {

class LaunchChecker {
 public:
  // Throws if the board cannot be made. Unless `whole_world`, other nodes have
  // workers too, and no calls are compared.
  LaunchChecker(bool whole_world, absl::Duration timeout);

  const Fd& board_file() const { return file_; }

  // A worker has found a problem.
  void Add(int rank, Problem problem);

  // An Uptime().
  absl::Duration next_look() const { return next_look_; }

  // If it is time, looks for workers that wait in vain. They must then be
  // stopped with the error that it returns.
  std::optional<LaunchError> Look(const Records& workers);

  // When the workers are gone: fails the test for all that was found.
  void Report(const Records& workers);

 private:
  std::optional<internal::Records> Read(const Records& workers) const;

  const bool whole_world_;
  const Fd file_;
  const Board board_;
  StuckWatch watch_;
  absl::Duration next_look_;
  std::vector<std::pair<int, Problem>> problems_;  // With the worker's rank.
};

}  // namespace lockstep::internal::launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_LAUNCH_CHECKER_H_
