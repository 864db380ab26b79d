// Runs distributed cases and reports their verdicts to GoogleTest.

#ifndef LOCKSTEP_HARNESS_SUPERVISOR_H_
#define LOCKSTEP_HARNESS_SUPERVISOR_H_

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "lockstep/harness/explore.h"
#include "lockstep/harness/flags.h"
#include "lockstep/harness/gpu_desk.h"
#include "lockstep/harness/host.h"
#include "lockstep/harness/meeting.h"
#include "lockstep/harness/plan.h"
#include "lockstep/harness/spawn.h"
#include "lockstep/harness/test_run.h"

namespace lockstep::internal {

// A distributed case that is to run.
struct Job {
  std::string name;  // In the plan.
  int world_size = 1;
  int gpus = 0;
};

class Supervisor {
 public:
  // The arguments must outlive the supervisor. `nodes` is null outside a
  // cluster.
  Supervisor(const Plan& plan, const Flags& flags, const Invocation& invocation,
             Host& host, GpuDesk& gpus, Nodes* nodes);

  // `job` must be GoogleTest's current test. `next` is the one that follows it
  // at once, if any, for which its ranks may stay.
  void Run(const Job& job, const Job* next);

 private:
  bool MayShareRanks(const Job& first, const Job& second) const;
  absl::StatusOr<RunResult> RunOnce(const RunOptions& options);
  absl::StatusOr<Outcome> RunAsAsked(const Job& job, bool may_stay);
  std::vector<std::string> NotesOnRanks() const;
  void Disband();
  void Report(const std::string& name, Outcome outcome) const;
  // Returns a line that says where it is, or nothing if there is no place for
  // it.
  std::optional<std::string> WriteTimeline(const std::string& name,
                                           const Outcome& outcome) const;
  std::string Rerun(const testing::TestInfo& test,
                    const Schedule& schedule) const;

  const Plan& plan_;
  const Flags& flags_;
  const Invocation& invocation_;
  Host& host_;
  GpuDesk& gpus_;
  Nodes* const nodes_;
  const std::filesystem::path output_dir_;
  const std::string bazel_target_;

  std::set<std::string> cases_run_;

  // Of the current or last case.
  Team team_;
  std::string seating_;
  std::vector<const Job*> team_jobs_;  // All that its ranks have run.
  const Job* stays_for_ = nullptr;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_SUPERVISOR_H_
