// The launcher's side of the checker, for a launch that a test makes. It owns
// the workers' board, and passes what they and it find on to the test.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_LAUNCH_CHECKER_H_
#define LOCKSTEP_LAUNCH_INTERNAL_LAUNCH_CHECKER_H_

#include <optional>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/shared_call_table.h"
#include "lockstep/check/internal/supervisor/stuck_watch.h"
#include "lockstep/launch/internal/outcome.h"

namespace lockstep::internal::inline launch {

class LaunchChecker {
 public:
  // Throws if the board cannot be made. Unless `whole_world`, other nodes have
  // workers too, and no calls are compared.
  LaunchChecker(bool whole_world, absl::Duration timeout);

  const Fd& table_file() const { return file_; }

  // A worker has found a finding.
  void Add(int rank, Finding finding);

  // An Uptime().
  absl::Duration next_look() const { return next_look_; }

  // If it is time, looks for workers that wait in vain. They must then be
  // stopped with the error that it returns.
  std::optional<LaunchError> Look(const WorkerRecords& workers);
  bool found_deadlock() const { return found_deadlock_; }

  // When the workers are gone: fails the test for all that was found.
  void Report(const WorkerRecords& workers);

 private:
  std::optional<CallTableSnapshot> Read(const WorkerRecords& workers) const;

  const bool whole_world_;
  const Fd file_;
  const SharedCallTable table_;
  StuckWatch watch_;
  absl::Duration next_look_;
  bool found_deadlock_ = false;
  std::vector<std::pair<int, Finding>> findings_;  // With the worker's rank.
};

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_LAUNCH_CHECKER_H_
