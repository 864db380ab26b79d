// Runs distributed cases and reports their verdicts to GoogleTest.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_RUNNER_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_RUNNER_H_

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "lockstep/harness/internal/common/flags.h"
#include "lockstep/harness/internal/common/spawn.h"
#include "lockstep/harness/internal/plan/plan.h"
#include "lockstep/harness/internal/supervisor/gpu_leaser.h"
#include "lockstep/harness/internal/supervisor/multinode/node_rendezvous.h"
#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"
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
// then compares the verdict with ExpectFailure(), and adds the report to
// GoogleTest's current test. With ReuseRanks(), it holds on to the ranks
// between consecutive cases of the same kind, until one of them fails.
class CaseRunner {
 public:
  // The arguments must outlive this object. `nodes` is null outside a cluster.
  CaseRunner(const Plan& plan, const Flags& flags, const Invocation& invocation,
             RankLauncher& launcher, GpuLeaser& gpus, Nodes* nodes);

  // Runs `job`, which must be GoogleTest's current test. `next` is the case
  // that directly follows it, if any. The ranks may be kept for that case.
  void Run(const ScheduledCase& job, const ScheduledCase* next);

 private:
  bool MayShareRanks(const ScheduledCase& first,
                     const ScheduledCase& second) const;
  // Returns an error if the flags or the cluster do not allow the case to run.
  absl::Status CheckRunnable(const ScheduledCase& job) const;
  absl::StatusOr<RunResult> RunOnce(const RunOptions& options);
  absl::StatusOr<RunResult> RunAllPhases(const ScheduledCase& job,
                                         const Variation& variation,
                                         bool may_be_reused);
  absl::StatusOr<RunResult> RunAsAsked(const ScheduledCase& job,
                                       bool may_be_reused);
  std::vector<std::string> NotesOnRanks() const;
  void EndReusedRanks();
  void Report(const std::string& name, const RunResult& result) const;
  // Writes the timeline, and returns a line that says where it is. Returns
  // nothing if there is no output directory.
  std::optional<std::string> WriteTimeline(const std::string& name,
                                           const RunResult& result) const;
  std::string Rerun(const testing::TestInfo& test,
                    const Variation& variation) const;

  const Plan& plan_;
  const Flags& flags_;
  const Invocation& invocation_;
  RankLauncher& launcher_;
  GpuLeaser& gpus_;
  Nodes* const nodes_;
  const std::filesystem::path output_dir_;
  const std::string bazel_target_;

  std::set<std::string> cases_run_;

  // These describe the ranks of the current or the last case.
  ReusedRanks reused_;
  std::string placement_text_;
  // All cases that those ranks have run.
  std::vector<const ScheduledCase*> reused_cases_;
  const ScheduledCase* kept_for_ = nullptr;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_RUNNER_H_
