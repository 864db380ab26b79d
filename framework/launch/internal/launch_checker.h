// The launcher's side of the checker, for a launch that a test makes. It owns
// the workers' call table, looks for deadlocks in it, and passes all findings
// on to the test.

#ifndef LOCKSTEP_LAUNCH_INTERNAL_LAUNCH_CHECKER_H_
#define LOCKSTEP_LAUNCH_INTERNAL_LAUNCH_CHECKER_H_

#include <optional>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/shared_call_table.h"
#include "lockstep/check/internal/supervisor/nccl/watch.h"
#include "lockstep/check/internal/supervisor/stuck_watch.h"
#include "lockstep/launch/internal/outcome.h"

namespace lockstep::internal::inline launch {

class LaunchChecker {
 public:
  // Throws if the call table cannot be made. Unless `whole_world` is set, other
  // nodes have workers too, and no calls are compared.
  LaunchChecker(int workers, bool whole_world, absl::Duration timeout);

  const Fd& table_file() const { return file_; }

  // Keeps a worker's finding for Report().
  void Add(int rank, Finding finding);
  void Add(int rank, const NcclEvent& event) {
    nccl_.rules().Apply(rank, event);
  }

  // Returns the Uptime() at which to call Look() again.
  absl::Duration next_look() const { return next_look_; }

  // Looks for deadlocked workers, if a look is due. If it returns an error, the
  // caller must stop the workers and throw it.
  std::optional<LaunchError> Look(const WorkerRecords& workers);
  bool found_deadlock() const { return found_deadlock_; }

  // Fails the test for each finding. Call this once the workers are gone.
  void Report(const WorkerRecords& workers);

 private:
  std::optional<CallTableSnapshot> Read(const WorkerRecords& workers) const;

  std::optional<Finding> FindNcclHang(const WorkerRecords& workers,
                                      const CallTableSnapshot& calls,
                                      bool at_once);

  const bool whole_world_;
  const Fd file_;
  const SharedCallTable table_;
  StuckWatch watch_;
  NcclWatch nccl_;
  absl::Duration next_look_;
  bool found_deadlock_ = false;
  std::vector<std::pair<int, Finding>> findings_;  // With the worker's rank.
};

}  // namespace lockstep::internal::inline launch

#endif  // LOCKSTEP_LAUNCH_INTERNAL_LAUNCH_CHECKER_H_
