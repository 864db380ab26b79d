// Runs distributed cases.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_RUNNER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_RUNNER_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lockstep/harness/internal/common/flags.h"
#include "lockstep/harness/internal/common/spawn.h"
#include "lockstep/harness/internal/plan/plan.h"
#include "lockstep/harness/internal/supervisor/case_reporter.h"
#include "lockstep/harness/internal/supervisor/gpu_leaser.h"
#include "lockstep/harness/internal/supervisor/multinode/node_rendezvous.h"
#include "lockstep/harness/internal/supervisor/rank_supply.h"
#include "lockstep/harness/internal/supervisor/test_run.h"

namespace lockstep::internal::inline supervisor {

// A distributed case that is to run.
struct ScheduledCase {
  std::string name;  // Its key in the Plan.
  int world_size = 1;
  int gpus = 0;
};

// In the supervisor, Run() is the body of every distributed case. It leases
// GPUs, gets RankProcesses for this machine or the cluster, and calls
// RunRanks() for each phase, once or through Explore() and SweepFault(). It
// then gives the result to a CaseReporter. With ReuseRanks(), it holds on to
// the ranks between consecutive cases of the same kind, until one of them
// fails.
class CaseRunner {
 public:
  // The arguments must outlive this object. `nodes` is null outside a cluster.
  CaseRunner(const Plan& plan, const Flags& flags, const Invocation& invocation,
             RankSupply& supply, GpuLeaser& gpus, Nodes* nodes);

  // Runs `job`, which must be GoogleTest's current test. `next` is the case
  // that directly follows it, if any. Its ranks may be started already,
  // or the present ones kept for it.
  void Run(const ScheduledCase& job, const ScheduledCase* next);

 private:
  bool MayShareRanks(const ScheduledCase& first,
                     const ScheduledCase& second) const;
  // Returns an error if the flags or the cluster do not allow the case to run.
  absl::Status CheckRunnable(const ScheduledCase& job) const;
  RunOptions OptionsFor(const ScheduledCase& job,
                        const Variation& variation) const;
  // Returns the options of the case's first run, if its ranks may start early.
  std::optional<RunOptions> OptionsToPrestart(const ScheduledCase* job) const;
  absl::Status MakeProcesses(int world_size);
  absl::StatusOr<RunResult> RunOnce(const RunOptions& options);
  absl::StatusOr<RunResult> RunAllPhases(const ScheduledCase& job,
                                         const Variation& variation,
                                         bool may_be_reused);
  absl::StatusOr<RunResult> RunAsAsked(const ScheduledCase& job,
                                       bool may_be_reused);
  std::vector<std::string> NotesOnRanks() const;
  void EndReusedRanks();

  const Plan& plan_;
  const Flags& flags_;
  const Invocation& invocation_;
  RankSupply& supply_;
  GpuLeaser& gpus_;
  Nodes* const nodes_;
  CaseReporter reporter_;

  // These describe the ranks of the current or the last case.
  ReusedRanks reused_;
  std::string placement_text_;
  // All cases that those ranks have run.
  std::vector<const ScheduledCase*> reused_cases_;
  const ScheduledCase* kept_for_ = nullptr;
  const ScheduledCase* next_ = nullptr;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_RUNNER_H_
