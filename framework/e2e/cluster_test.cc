// Tests clusters whose nodes all run on this machine, with the environment
// variables that a launcher would set.

#include <csignal>
#include <list>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/e2e/subject.h"
#include "lockstep/internal/ipc/port.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Not;

class Cluster : public testing::Test {
 protected:
  Subject& Start(int node, const std::string& filter, Variables variables = {},
                 const std::string& program = "cluster_subject") {
    variables.insert(
        {{"RANK", std::to_string(node)},
         {"WORLD_SIZE", "2"},
         {"MASTER_ADDR", "127.0.0.1"},
         {"MASTER_PORT", std::to_string(port_.number())},
         {"LOCKSTEP_CLUSTER", "1"},
         {"LOCKSTEP_CLUSTER_DIR", shares_a_dir_ ? root_.path() : ""},
         {"XML_OUTPUT_FILE", Xml(node)}});
    return nodes_.emplace_back(program, Arguments{"--gtest_filter=" + filter},
                               variables);
  }

  // Returns the outcomes of the nodes, in the order in which they were started.
  std::vector<Outcome> Finish(int orphans = 0) {
    std::vector<Outcome> outcomes;
    for (Subject& node : nodes_) outcomes.push_back(node.AwaitEnd());
    for (Subject& node : nodes_) node.Finish(std::exchange(orphans, 0));
    nodes_.clear();
    return outcomes;
  }

  // Returns the first node's outcome.
  Outcome OnTwoNodes(const std::string& filter, const Variables& variables = {},
                     const std::string& program = "cluster_subject") {
    Start(1, filter, variables, program);
    Start(0, filter, variables, program);
    const std::vector<Outcome> outcomes = Finish();
    EXPECT_EQ(outcomes[0].status, outcomes[1].status);
    EXPECT_THAT(outcomes[0], Not(Says("[ RUN")));
    EXPECT_FALSE(fs::exists(Xml(1)));
    EXPECT_TRUE(fs::is_empty(root_.path()));
    return outcomes[1];
  }

  fs::path Xml(int node) const {
    return reports_.path() / (std::to_string(node) + ".xml");
  }

  bool shares_a_dir_ = false;
  const internal::PrivateDir reports_ = NewDir();

 private:
  const internal::PrivateDir root_ = NewDir();
  const internal::ReservedPort port_ =
      internal::ReservedPort::Reserve().value();
  std::list<Subject> nodes_;
};

class Meeting : public Cluster, public testing::WithParamInterface<bool> {
 protected:
  Meeting() { shares_a_dir_ = GetParam(); }
};

INSTANTIATE_TEST_SUITE_P(, Meeting, testing::Bool(), [](const auto& file) {
  return file.param ? "file" : "store";
});

TEST_P(Meeting, RunsTestsAcrossTheNodes) {
  const Outcome outcome =
      OnTwoNodes("Passing.*:Reused.*", {{"LOCKSTEP_LIVE_OUTPUT", "1"}});
  EXPECT_THAT(outcome, AllOf(Passes(), Says("rank 3 is local rank 1 of 2"),
                             Says(GetParam() ? "rank 3 sees 4 files"
                                             : "rank 3 sees 2 files")));
  EXPECT_EQ(outcome.Count("a plain test ran"), 1);
  EXPECT_EQ(outcome.Count("fresh ranks"), 1);
  EXPECT_EQ(XPath(Xml(0),
                  "concat(count(//testcase), ' ', "
                  "//testcase[@name='Sums/4ranks']//@value)"),
            "13 4");
}

TEST_P(Meeting, NamesANodeThatDoesNotCome) {
  const Variables soon = {{"LOCKSTEP_CLUSTER_WAIT", "200ms"}};
  Start(0, "Passing.*", soon);
  EXPECT_THAT(Finish()[0],
              AllOf(FailsWith({"error"}),
                    Says("node 1 of 2 did not come within 200ms")));
  Start(1, "Passing.*", soon);
  EXPECT_THAT(Finish()[0], AllOf(FailsWith({"error"}),
                                 Says("did not meet node 0 within 200ms")));
}

TEST_P(Meeting, RunsPhasesOnlyInASharedDirectoryAndRestartsNoSingleRank) {
  const Outcome outcome = OnTwoNodes("Restarts.*");
  EXPECT_THAT(outcome, Says("Fault::Restart() works on one machine"));
  EXPECT_EQ(outcome.Passed().size(), GetParam() ? 1 : 0);
  EXPECT_EQ(outcome.Count("Then() needs --lockstep_cluster_dir"),
            GetParam() ? 0 : 1);
}

TEST_F(Cluster, HasTheChecksOfInference) {
  const Outcome outcome = OnTwoNodes("Serving.*");
  EXPECT_THAT(outcome, Passes());
  EXPECT_EQ(outcome.Passed().size(), 3);
}

TEST_F(Cluster, SpawnsRanksToo) {
  EXPECT_THAT(OnTwoNodes("Passing.Sums/4ranks", {{"LOCKSTEP_START", "spawn"}}),
              Passes());
}

TEST_F(Cluster, NamesAMismatchAndNotWhatItCaused) {
  const Outcome outcome = OnTwoNodes("Failing.*Mismatch");
  EXPECT_THAT(outcome,
              AllOf(FailsWith({"collective-mismatch", "collective-mismatch"}),
                    SaysLike("ranks 2-3 +allreduce +float32.4000. "
                             "SUM.*cluster_subject.cc:[0-9]+"),
                    Says("ranks 2-3 on node 1")));
  EXPECT_EQ(
      XPath(Xml(0),
            "count(//failure[contains(., 'ranks disagree about call 1')])"),
      "2");
}

TEST_F(Cluster, AppliesNcclsRules) {
  const Outcome outcome = OnTwoNodes("OnNccl.*");
  EXPECT_THAT(outcome, AllOf(FailsWith({"deadlock"}),
                             Says("ranks 0-3 may hang on NCCL")));
  EXPECT_THAT(outcome.Passed(), ElementsAre("OnNccl.InOrder"));
}

TEST_F(Cluster, GivesEachVerdictForARankOnAnotherNode) {
  EXPECT_THAT(OnTwoNodes("Failing.*-*Mismatch",
                         {{"LOCKSTEP_OUTPUT_DIR", reports_.path()}}),
              AllOf(FailsWith({"assertion", "crash", "deadlock", "timeout",
                               "replica-drift", "leak"}),
                    Says("[rank 3] last words"), Says("rank 2 died of SIGSEGV"),
                    Says("Failing_Crash_Test::TestBody"),
                    Says("Failing_Timeout_Test::TestBody"),
                    Says("waiting for rank 3"), Says("rank 1 left a process")));
  EXPECT_THAT(ReadFile(reports_.path() / "Failing.Deadlock/timeline.json"),
              testing::ContainsRegex(R"("pid":3[^}]*FAILED: allreduce)"));
}

TEST_F(Cluster, FailsOnEitherNodeWhenTheOtherIsKilledOrFallsSilent) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    for (const int victim : {0, 1}) {
      const Variables variables = {
          {"LOCKSTEP_LIVE_OUTPUT", "1"},
          {"LOCKSTEP_CLUSTER_SILENCE", signal == SIGSTOP ? "3s" : "1h"}};
      Subject* nodes[] = {&Start(0, "Endless.*", variables),
                          &Start(1, "Endless.*", variables)};
      nodes[0]->AwaitOutput("under way");
      kill(nodes[victim]->pid(), signal);
      const Outcome other = nodes[1 - victim]->AwaitEnd();
      kill(nodes[victim]->pid(), SIGKILL);
      // The orphans are the keepers of the first node and of the victim.
      Finish(/*orphans=*/1 + victim);
      if (victim == 0) {
        EXPECT_THAT(other,
                    AllOf(FailsWith({"error"}), Says("has lost node 0")));
      } else {
        EXPECT_THAT(other, AllOf(FailsWith({"error", "error"}),
                                 SaysLike("error: node 1 .* was lost"),
                                 Says("the test was not started, as node 1")));
      }
    }
  }
}

TEST_F(Cluster, EndsAllNodesWhenTheFirstIsInterrupted) {
  Subject& first = Start(0, "Endless.*", {{"LOCKSTEP_LIVE_OUTPUT", "1"}});
  Start(1, "Endless.*");
  first.AwaitOutput("under way");
  kill(first.pid(), SIGTERM);
  EXPECT_THAT(Finish(), ElementsAre(Says("interrupted by SIGTERM"),
                                    Exited(128 + SIGTERM)));
}

TEST_F(Cluster, RefusesNodesThatDiffer) {
  shares_a_dir_ = true;
  Start(0, "Passing.*");
  Start(1, "Passing.Sums");
  EXPECT_THAT(Finish(),
              Each(AllOf(FailsWith({"error"}), Says("different tests"),
                         Says("3 with the filter"))));
  Start(0, "*");
  Start(1, "*", {}, "runner_subject");
  EXPECT_THAT(Finish(),
              Each(AllOf(FailsWith({"error"}), Says("different programs"))));
  Start(0, "*");
  Start(1, "*", {{"WORLD_SIZE", "3"}});
  EXPECT_THAT(Finish(),
              Each(AllOf(FailsWith({"error"}), Says("told of 3 nodes"))));
}

TEST_F(Cluster, RefusesASecondJobOfTheSameName) {
  shares_a_dir_ = true;
  Subject& first = Start(0, "Endless.*", {{"LOCKSTEP_LIVE_OUTPUT", "1"}});
  Start(1, "Endless.*");
  first.AwaitOutput("under way");
  EXPECT_THAT(
      Start(0, "Endless.*", {{"LOCKSTEP_CLUSTER_WAIT", "1"}}).AwaitEnd(),
      AllOf(FailsWith({"error"}), Says("its own MASTER_PORT")));
  kill(first.pid(), SIGTERM);
  Finish(/*orphans=*/1);
}

TEST_F(Cluster, CountsGpusForEachNode) {
  shares_a_dir_ = true;
  Start(0, "Needs.Gpus:Leases.All",
        {{"GPUS", "ab"}, {"LOCKSTEP_LIVE_OUTPUT", "1"}}, "runner_subject");
  Start(1, "Needs.Gpus:Leases.All", {{"GPUS", "cd"}}, "runner_subject");
  EXPECT_THAT(Finish()[0], AllOf(Says("[  PASSED  ] 3 tests"),
                                 Says("rank 2 of 4 is local rank 0")));
  Start(0, "Needs.Gpus", {{"GPUS", "ab"}}, "runner_subject");
  Start(1, "Needs.Gpus", {{"GPUS", "c"}}, "runner_subject");
  EXPECT_THAT(Finish()[0], Says("needs 2 GPUs, found 1 (on node 1"));
}

TEST_F(Cluster, SaysWhatToChangeIfStartedOncePerGpu) {
  shares_a_dir_ = true;
  EXPECT_THAT(OnTwoNodes("Needs.Gpus", {{"GPUS", "ab"}}, "runner_subject"),
              AllOf(FailsWith({"error"}), Says("torchrun --nproc-per-node=1")));
  EXPECT_THAT(OnTwoNodes("Needs.Nothing", {{"GPUS", "ab"}}, "runner_subject"),
              Passes());
}

TEST_F(Cluster, IsNeverGuessedFromVariables) {
  Start(1, "Passing.Sums", {{"LOCKSTEP_CLUSTER", ""}});
  EXPECT_THAT(Finish()[0], Passes());
}

TEST_F(Cluster, SaysWhatIsMissing) {
  EXPECT_THAT(RunProgram("runner_subject", {"--lockstep_cluster"}),
              AllOf(FailsWith({"error"}), Says("no launcher")));
  Start(0, "*", {}, "runner_subject");
  EXPECT_THAT(Finish()[0],
              AllOf(FailsWith({"error"}), Says("--lockstep_cluster_dir")));
  Start(0, "*", {{"LOCKSTEP_CLUSTER_DIR", "/no/such/dir"}}, "runner_subject");
  EXPECT_THAT(Finish()[0],
              AllOf(FailsWith({"error"}), Says("no directory on this node")));
  Start(0, "*", {{"LOCKSTEP_DEBUG", "0"}}, "runner_subject");
  EXPECT_THAT(Finish()[0],
              AllOf(FailsWith({"error"}), Says("work on one machine")));
}

}  // namespace
}  // namespace lockstep::e2e
