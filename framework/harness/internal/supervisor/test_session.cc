#include "lockstep/harness/internal/supervisor/test_session.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lockstep/harness/internal/common/rank_environment.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/supervisor/listing.h"
#include "lockstep/harness/internal/supervisor/multinode/node_agent.h"
#include "lockstep/harness/internal/supervisor/processes/interruption.h"
#include "lockstep/harness/internal/supervisor/report/rank_output.h"
#include "lockstep/harness/internal/supervisor/report_error.h"
#include "lockstep/harness/internal/supervisor/shards.h"
#include "lockstep/internal/base/status_macros.h"

namespace lockstep::internal::inline supervisor {
namespace {

using testing::TestPartResult;

const testing::UnitTest& Unit() { return *testing::UnitTest::GetInstance(); }

bool Runs(const std::pair<const std::string, Case>& entry) {
  return entry.second.test->should_run();
}

bool AnyShardHasADistributedCase(const Plan& plan) {
  for (const testing::TestSuite* suite : AllSuites()) {
    for (const testing::TestInfo* test : TestsOfAllShards(*suite)) {
      const Case& test_case = plan.CaseOf(*test);
      if (test_case.world != nullptr || IsInvalid(test_case)) return true;
    }
  }
  return false;
}

}  // namespace

absl::Status TestSession::Begin() {
  if ((!flags_.schedule.empty() || flags_.fault_site) &&
      !AnyShardHasADistributedCase(plan_)) {
    return SeedDoesNotFit(
        "the filter selects no distributed test for the seed to replay");
  }
  EvenOutShards(plan_);
  ApplySelection();
  // Counting GPUs is slow, so it is done only if a case needs it.
  const bool any_cases = std::ranges::any_of(plan_.cases(), Runs);
  Machine machine = any_cases ? ThisMachine() : KnownFacts();
  if (flags_.list) {
    std::fputs(Listing(plan_, machine).c_str(), stdout);
    // `bazel run` sets both of these variables.
    if (std::getenv("TEST_TARGET") == nullptr ||
        std::getenv("BUILD_WORKSPACE_DIRECTORY") != nullptr)
      std::exit(EXIT_SUCCESS);
    return absl::FailedPreconditionError(
        "--lockstep_list runs no test, so under `bazel test` it is no pass. "
        "Run the program itself");
  }
  if (flags_.cluster) {
    LOCKSTEP_RETURN_IF_ERROR(ConnectNodes(machine));
  }

  std::set<const testing::TestInfo*> replaced;
  for (const auto& entry : plan_.cases()) {
    if (Runs(entry) && !Decide(entry.first, entry.second, machine))
      replaced.insert(entry.second.test);
  }
  gpus_.emplace(flags_, machine, invocation_.kill_time);
  // This comes first, because forked ranks need the environments that
  // PlainSetUp hides.
  if (!jobs_.empty()) {
    if (const auto dir = OutputDir(flags_, invocation_); !dir.empty()) {
      if (absl::Status status = PrepareOutputDir(dir); !status.ok()) {
        Close();
        return status;
      }
    }
    const bool any_plain =
        std::cmp_less(replaced.size(), Unit().test_to_run_count());
    if (!launcher_) launcher_.emplace(plan_, flags_, invocation_, any_plain);
    supply_.emplace(*launcher_, /*prestarts=*/flags_.prestart && !nodes_ &&
                                    jobs_.size() > 1,
                    flags_.check);
    runner_.emplace(plan_, flags_, invocation_, *supply_, *gpus_,
                    nodes_ ? &*nodes_ : nullptr);
    // This keeps a file descriptor free for GoogleTest, which aborts if it
    // cannot open its XML file.
    const Fd spare(open("/dev/null", O_RDONLY | O_CLOEXEC));
    WatchForInterruption();
  }
  plain_set_up_.emplace(replaced);
  return absl::OkStatus();
}

void TestSession::ApplySelection() const {
  if (flags_.select.empty()) return;
  for (testing::TestSuite* suite : AllSuites()) {
    for (testing::TestInfo* test : TestsOf(*suite)) {
      const Case& test_case = plan_.CaseOf(*test);
      // The needs of an invalid case are unknown, so it fails in every
      // selection.
      if (IsInvalid(test_case) || flags_.select.Covers(DemandsOf(test_case)))
        continue;
      Deselect(*suite, *test);
    }
  }
}

absl::Status TestSession::ConnectNodes(Machine& machine) {
  LOCKSTEP_ASSIGN_OR_RETURN(const Cluster place, FindPlace());
  const bool needs_gpus =
      std::ranges::any_of(plan_.cases(), [](const auto& entry) {
        return Runs(entry) && entry.second.world != nullptr &&
               GpusFor(DemandsOf(entry.second)) > 0;
      });
  const NodeFacts own = OwnFacts(place, flags_, machine, needs_gpus);
  // The fork server starts first, so that no rank inherits the threads and
  // sockets of the rendezvous.
  launcher_.emplace(plan_, flags_, invocation_,
                    /*beside_plain_tests=*/place.rank == 0);
  if (place.rank == 0) {
    absl::StatusOr<Nodes> nodes = GatherNodes(place, flags_, own);
    if (!nodes.ok()) {
      Close();
      return nodes.status();
    }
    machine = WeakestMachine(machine, nodes_.emplace(*std::move(nodes)).facts);
    // With the launcher's variables, a plain test would wait for peers that
    // never run it.
    ForgetLauncher();
    return absl::OkStatus();
  }

  absl::StatusOr<NodeLink> link = JoinFirstNode(place, flags_, own);
  absl::StatusOr<int> status =
      link.ok() ? RunNodeAgent(*link, *launcher_) : link.status();
  Close();
  if (!link.ok()) return link.status();
  if (!status.ok()) {
    return absl::UnavailableError(absl::StrCat(
        NodeName(own), " has lost node 0, which writes the report: ",
        status.status().message()));
  }
  absl::PrintF(
      "Node %d of %d is done. The run %s, and node 0 has the report.\n",
      place.rank, place.world_size, *status == 0 ? "passed" : "failed");
  std::fflush(stdout);
  AwaitFirstNodesExit(*link);
  // GoogleTest removes this file at the end of a run, which this node never
  // reaches.
  if (const char* file = std::getenv("TEST_PREMATURE_EXIT_FILE")) unlink(file);
  std::exit(*status);
}

bool TestSession::Decide(const std::string& name, const Case& test_case,
                         const Machine& machine) {
  testing::TestInfo& test = *test_case.test;
  const int nodes = nodes_ ? nodes_->place.world_size : 1;
  const absl::StatusOr<std::vector<Judgement>> judgements =
      JudgeRequirements(machine, test_case, nodes);
  if (!judgements.ok()) {
    SetAction(test, [&test, status = judgements.status()] {
      ReportError(&test, status.message());
    });
    return false;
  }
  if (const std::string reason = skips_.NoteRequirements(test, *judgements);
      skips_.LacksRequirement(test)) {
    SetAction(test, [&test, reason] {
      AddResult(TestPartResult::kSkip, test.file(), test.line(), reason);
    });
    return false;
  }
  ScheduledCase job{name, test_case.shape.size,
                    GpusFor(DemandsOf(test_case, nodes))};
  if (test_case.world == nullptr) {
    if (job.gpus > 0) plain_gpus_[&test] = job.gpus;
    return true;
  }
  if (test_case.world->options.all_gpus) {
    job.gpus = machine.gpus;
    job.world_size = std::min(machine.gpus * nodes, kMaxWorldSize);
  }
  jobs_[&test] = std::move(job);
  SetAction(test, [this, &test] { Supervise(test); });
  return false;
}

const ScheduledCase* TestSession::CaseAfter(
    const testing::TestInfo& test) const {
  const testing::TestSuite* const own_suite = plan_.CaseOf(test).suite;
  bool after = false;
  for (int s = 0; s < Unit().total_test_suite_count(); ++s) {
    const testing::TestSuite& suite = *Unit().GetTestSuite(s);
    for (int i = 0;
         (after || &suite == own_suite) && i < suite.total_test_count(); ++i) {
      const testing::TestInfo* other = suite.GetTestInfo(i);
      if (after && other->should_run() && !skips_.LacksRequirement(*other))
        return jobs_.contains(other) ? &jobs_.at(other) : nullptr;
      after = after || other == &test;
    }
  }
  return nullptr;
}

void TestSession::Supervise(const testing::TestInfo& test) {
  if (const DeferInterruption defer; runner_)
    runner_->Run(jobs_.at(&test), CaseAfter(test));
  if (!Interrupted()) return;
  Close();
  TellNodesToExit(128 + InterruptingSignal());
  EndInterruptedRun();
}

void TestSession::OnTestStart(const testing::TestInfo& test) {
  if (!gpus_ || !plain_gpus_.contains(&test)) return;
  const absl::Status leased = gpus_->LeaseFirst(plain_gpus_[&test]);
  if (!leased.ok())
    ReportError(&test, leased.message(), TestPartResult::kFatalFailure);
}

void TestSession::OnTestEnd(const testing::TestInfo& test) {
  if (gpus_ && plain_gpus_.contains(&test)) gpus_->GiveBack();
  skips_.Review(test, flags_.require);
}

void TestSession::OnTestsEnd() {
  if (!nodes_ || (!nodes_->Health().ok() && Unit().Failed())) return;
  // A lost node exits with an error, so we must too.
  if (const absl::Status health = nodes_->PingAll(); !health.ok()) {
    ReportError(nullptr, health.message());
  }
}

void TestSession::End() {
  std::fputs(skips_.Summary().c_str(), stdout);
  const auto without_group = std::ranges::count_if(jobs_, [&](const auto& job) {
    return flags_.backend && !plan_.CaseOf(*job.first).world->options.group;
  });
  if (flags_.backend && std::cmp_greater(jobs_.size(), without_group)) {
    absl::PrintF("\nNote: the tests with a group ran on %s.\n",
                 CaseName(*flags_.backend));
  }
  if (without_group > 0) {
    absl::PrintF(
        "\nNote: --lockstep_backend did not change the %d %s with NoGroup(), "
        "nor any backend that the code makes itself.\n",
        without_group, without_group == 1 ? "case" : "cases");
  }
  plain_set_up_.reset();
  Close();
}

void TestSession::Close() {
  runner_.reset();
  supply_.reset();
  launcher_.reset();
  gpus_.reset();
}

void TestSession::TellNodesToExit(int status) {
  if (!nodes_) return;
  std::fflush(nullptr);
  nodes_->shared_dir.reset();
  nodes_->TellToExit(status);
  nodes_.reset();
}

}  // namespace lockstep::internal::inline supervisor
