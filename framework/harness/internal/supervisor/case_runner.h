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
  std::string name;  // In the plan.
  int world_size = 1;
  int gpus = 0;
};

class CaseRunner {
 public:
  // The arguments must outlive the supervisor. `nodes` is null outside a
  // cluster.
  CaseRunner(const Plan& plan, const Flags& flags, const Invocation& invocation,
             RankLauncher& launcher, GpuLeaser& gpus, Nodes* nodes);

  // `job` must be GoogleTest's current test. `next` is the one that follows it
  // at once, if any, for which its ranks may stay.
  void Run(const ScheduledCase& job, const ScheduledCase* next);

 private:
  bool MayShareRanks(const ScheduledCase& first,
                     const ScheduledCase& second) const;
  absl::StatusOr<RunResult> RunOnce(const RunOptions& options);
  absl::StatusOr<RunResult> RunAsAsked(const ScheduledCase& job,
                                       bool may_be_reused);
  std::vector<std::string> NotesOnRanks() const;
  void EndReusedRanks();
  void Report(const std::string& name, const RunResult& result) const;
  // Returns a line that says where it is, or nothing if there is no place for
  // it.
  std::optional<std::string> WriteTimeline(const std::string& name,
                                           const RunResult& result) const;
  std::string Rerun(const testing::TestInfo& test,
                    const Schedule& schedule) const;

  const Plan& plan_;
  const Flags& flags_;
  const Invocation& invocation_;
  RankLauncher& launcher_;
  GpuLeaser& gpus_;
  Nodes* const nodes_;
  const std::filesystem::path output_dir_;
  const std::string bazel_target_;

  std::set<std::string> cases_run_;

  // Of the current or last case.
  ReusedRanks reused_;
  std::string placement_text_;
  std::vector<const ScheduledCase*>
      reused_cases_;  // All that its ranks have run.
  const ScheduledCase* kept_for_ = nullptr;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_CASE_RUNNER_H_
