// One RUN_ALL_TESTS() of the supervisor: decides what becomes of each test, and
// holds what they need.

#ifndef LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_TEST_SESSION_H_
#define LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_TEST_SESSION_H_

#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "gtest/gtest.h"
#include "lockstep/harness/internal/common/flags.h"
#include "lockstep/harness/internal/plan/plan.h"
#include "lockstep/harness/internal/supervisor/case_runner.h"
#include "lockstep/harness/internal/supervisor/gpu_leaser.h"
#include "lockstep/harness/internal/supervisor/multinode/node_rendezvous.h"
#include "lockstep/harness/internal/supervisor/plain_set_up.h"
#include "lockstep/harness/internal/supervisor/processes/rank_launcher.h"
#include "lockstep/harness/internal/supervisor/skips.h"

namespace lockstep::internal::inline supervisor {

class TestSession {
 public:
  // The arguments must outlive it.
  TestSession(const Plan& plan, const Flags& flags,
              const Invocation& invocation)
      : plan_(plan), flags_(flags), invocation_(invocation) {}

  // Call it once GoogleTest has filtered its tests. With --lockstep_list, and
  // on each node of a cluster but the first, it ends the program.
  absl::Status Begin();

  // GoogleTest's events.
  void OnTestStart(const testing::TestInfo& test);
  void OnTestEnd(const testing::TestInfo& test);
  void OnTestsEnd();
  void End();

  // On the first node of a cluster, passes on this process's exit status.
  void DismissNodes(int status);

 private:
  void ApplySelection() const;
  absl::Status MeetNodes(Machine& machine);
  // Returns whether the test still runs in this process, as it is.
  bool Decide(const std::string& name, const Case& test_case,
              const Machine& machine);
  const ScheduledCase* CaseAfter(const testing::TestInfo& test) const;
  void Supervise(const testing::TestInfo& test);
  void Close();

  const Plan& plan_;
  const Flags& flags_;
  const Invocation& invocation_;

  Skips skips_;
  std::map<const testing::TestInfo*, ScheduledCase> jobs_;
  std::map<const testing::TestInfo*, int> plain_gpus_;
  std::optional<Nodes> nodes_;
  std::optional<GpuLeaser> gpus_;
  std::optional<RankLauncher> launcher_;
  std::optional<CaseRunner> runner_;
  std::optional<PlainSetUp> plain_set_up_;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_TEST_SESSION_H_
