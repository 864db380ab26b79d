// Runs distributed cases and reports their verdicts to GoogleTest.

#ifndef LOCKSTEP_HARNESS_SUPERVISOR_H_
#define LOCKSTEP_HARNESS_SUPERVISOR_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "lockstep/harness/explore.h"
#include "lockstep/harness/flags.h"
#include "lockstep/harness/plan.h"
#include "lockstep/harness/spawn.h"
#include "lockstep/harness/test_run.h"
#include "lockstep/process/fork_server.h"
#include "lockstep/process/private_dir.h"

namespace lockstep::internal {

// Fails the current test, `test`, with "[lockstep] error: <message>".
void ReportError(const testing::TestInfo& test, std::string_view message);

class Supervisor {
 public:
  // Starts the fork server, so forked ranks see the process as it is now. The
  // arguments must outlive the supervisor.
  Supervisor(const Plan& plan, const Flags& flags, const Invocation& invocation,
             bool beside_plain_tests);

  // Runs the case that `plan` knows as `name`, which must be GoogleTest's
  // current test.
  void Run(const std::string& name, int world_size);

 private:
  absl::Status StartServer();
  absl::StatusOr<RunResult> RunInNewDir(RunOptions options);
  absl::StatusOr<Outcome> RunAsAsked(const std::string& name, int world_size);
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
  const ForkServer::Kinship kinship_;
  // The Uptime() at which Bazel kills this program.
  const absl::Duration kill_time_;
  const std::filesystem::path output_dir_;
  const std::string bazel_target_;

  bool may_fork_ = true;
  int runs_ = 0;
  std::set<std::string> cases_run_;
  std::optional<PrivateDir> dir_;
  std::unique_ptr<ForkServer> server_;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_SUPERVISOR_H_
