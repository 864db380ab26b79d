// The supervisor's state during one RUN_ALL_TESTS().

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
#include "lockstep/harness/internal/supervisor/rank_supply.h"
#include "lockstep/harness/internal/supervisor/skips.h"

namespace lockstep::internal::inline supervisor {

// Begin() decides what becomes of each selected test. A plain test is left
// alone. One whose requirements are unmet is made to skip. A distributed case
// gets a new body, which calls the CaseRunner. The session owns what those
// tests share: the fork server, the GPU lease and, on a cluster, the links to
// the other nodes.
class TestSession {
 public:
  // The arguments must outlive this object.
  TestSession(const Plan& plan, const Flags& flags,
              const Invocation& invocation)
      : plan_(plan), flags_(flags), invocation_(invocation) {}

  // Call this once GoogleTest has filtered its tests. It ends the program if
  // --lockstep_list is given, and on every node of a cluster other than node 0.
  absl::Status Begin();

  // Call these for the GoogleTest events of the same names.
  void OnTestStart(const testing::TestInfo& test);
  void OnTestEnd(const testing::TestInfo& test);
  void OnTestsEnd();
  void End();

  // On node 0 of a cluster, tells the other nodes to exit with `status`.
  void TellNodesToExit(int status);

 private:
  void ApplySelection() const;
  absl::Status ConnectNodes(Machine& machine);
  // Makes the test fail, skip or run on ranks. Returns true if it is instead
  // left to run in this process.
  bool Decide(const std::string& name, const Case& test_case,
              const Machine& machine);
  // Returns the test that runs after `test`, if it is a distributed case.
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
  std::optional<RankSupply> supply_;
  std::optional<CaseRunner> runner_;
  std::optional<PlainSetUp> plain_set_up_;
};

}  // namespace lockstep::internal::inline supervisor

#endif  // LOCKSTEP_HARNESS_INTERNAL_SUPERVISOR_TEST_SESSION_H_
