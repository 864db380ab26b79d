#include "lockstep/cluster/cluster.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <iterator>
#include <random>
#include <string>
#include <utility>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/base/mutations.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::FieldsAre;
using ::testing::Ge;
using ::testing::HasSubstr;
using ::testing::Lt;
using Variables = EnvironmentVariables;

Variables With(const Variables& base, Variables changes) {
  changes.insert(base.begin(), base.end());
  return changes;
}

Variables Torchrun(const Variables& changes = {}) {
  return With({{"RANK", "5"},
               {"WORLD_SIZE", "8"},
               {"LOCAL_RANK", "1"},
               {"LOCAL_WORLD_SIZE", "4"},
               {"GROUP_RANK", "1"},
               {"GROUP_WORLD_SIZE", "2"},
               {"MASTER_ADDR", "head"},
               {"MASTER_PORT", "1234"},
               {"TORCHELASTIC_RUN_ID", "none"},
               {"TORCHELASTIC_RESTART_COUNT", "2"},
               {"TORCHELASTIC_USE_AGENT_STORE", "True"}},
              changes);
}

Variables Slurm(const Variables& changes = {}) {
  return With({{"ENVIRONMENT", "BATCH"},
               {"SLURM_JOB_ID", "14007"},
               {"SLURM_STEP_ID", "0"},
               {"SLURM_PROCID", "8"},
               {"SLURM_NTASKS", "9"},
               {"SLURM_LOCALID", "0"},
               {"SLURM_NODEID", "4"},
               {"SLURM_NNODES", "5"},
               {"SLURM_JOB_NODELIST", "gpu[01-04,07]"},
               {"SLURM_TASKS_PER_NODE", "2(x4),1"}},
              changes);
}

Variables OpenMpi(const Variables& changes = {}) {
  return With({{"OMPI_COMM_WORLD_RANK", "1"},
               {"OMPI_COMM_WORLD_SIZE", "2"},
               {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
               {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}},
              changes);
}

Cluster Detected(const Variables& variables) {
  const absl::StatusOr<Cluster> cluster = DetectCluster(variables);
  EXPECT_TRUE(cluster.ok()) << cluster.status();
  return cluster.value_or(Cluster{.rank = -1});
}

TEST(Cluster, IsLocalWithoutALauncher) {
  EXPECT_THAT(Detected({{"MASTER_PORT", "x"}, {"RANK", " "}}),
              FieldsAre(ClusterKind::kLocal, 0, 1, 0, 1, 0, 1, "127.0.0.1",
                        29500, false, 0));
}

TEST(Cluster, ReadsTorchrun) {
  EXPECT_THAT(Detected(Torchrun({{"RANK", " 5\r\n"}})),
              FieldsAre(ClusterKind::kTorchrun, 5, 8, 1, 4, 1, 2, "head", 1234,
                        true, 2));
  EXPECT_THAT(
      Detected({{"RANK", "1"}, {"WORLD_SIZE", "2"}}),
      FieldsAre(ClusterKind::kTorchrun, 1, 2, 1, std::nullopt, std::nullopt,
                std::nullopt, "127.0.0.1", 29500, false, 0));
  EXPECT_EQ(Detected(Torchrun({{"MASTER_ADDR", "::1"}})).master_address, "::1");
}

TEST(Cluster, ReadsSlurm) {
  EXPECT_THAT(Detected(Slurm()), FieldsAre(ClusterKind::kSlurm, 8, 9, 0, 1, 4,
                                           5, "gpu01", 15007, false, 0));
  EXPECT_NE(Detected(Slurm({{"SLURM_STEP_ID", "1"}})).master_port, 15007);
  const Cluster told =
      Detected(Slurm({{"MASTER_ADDR", "ib0"}, {"MASTER_PORT", "99"}}));
  EXPECT_EQ(told.master_address, "ib0");
  EXPECT_EQ(told.master_port, 99);
}

TEST(Cluster, PrefersTheSlurmStepToItsJob) {
  EXPECT_THAT(Detected(Slurm({{"SLURM_PROCID", "1"},
                              {"SLURM_LOCALID", "1"},
                              {"SLURM_NODEID", "0"},
                              {"SLURM_STEP_NUM_TASKS", "2"},
                              {"SLURM_STEP_NUM_NODES", "1"},
                              {"SLURM_STEP_NODELIST", "gpu07"},
                              {"SLURM_STEP_TASKS_PER_NODE", "2"}})),
              FieldsAre(ClusterKind::kSlurm, 1, 2, 1, 2, 0, 1, "127.0.0.1",
                        15007, false, 0));
}

TEST(Cluster, TakesNoShellOrBatchScriptForASlurmTask) {
  const Variables no_step = {{"SLURM_STEP_ID", ""}, {"ENVIRONMENT", ""}};
  const Variables cases[] = {
      Slurm({{"SLURM_STEP_ID", "4294967290"}}),
      // Slurm 26.05 prints the ids of the batch and interactive steps as
      // signed.
      Slurm({{"SLURM_STEP_ID", "-5"}}),
      Slurm({{"SLURM_STEP_ID", "-6"}, {"SLURM_PTY_PORT", "45418"}}),
      Slurm({{"SLURM_STEP_ID", ""}, {"WORLD_SIZE", "9"}}),
      Slurm({{"SLURM_PROCID", ""}}),
      Slurm(With(no_step, {{"SLURM_JOB_NAME", "bash"}})),
      Slurm(With(no_step, {{"SLURM_JOB_NAME", "interactive"}}))};
  for (const Variables& variables : cases) {
    EXPECT_EQ(Detected(variables).kind, ClusterKind::kLocal)
        << testing::PrintToString(variables);
  }
  EXPECT_EQ(Detected(Slurm(no_step)).kind, ClusterKind::kSlurm);
  // srun from an interactive allocation, and `srun bash -c ...`.
  EXPECT_EQ(Detected(Slurm({{"SLURM_JOB_NAME", "bash"}})).kind,
            ClusterKind::kSlurm);
  EXPECT_EQ(ReadCluster(ClusterKind::kSlurm, cases[0])->rank, 8);
  EXPECT_EQ(ReadCluster(ClusterKind::kSlurm, cases[2])->master_port,
            ReadCluster(ClusterKind::kSlurm, cases[0])->master_port);
}

// Makes the processes that a task of Slurm would have, and returns what the
// program that the task starts takes itself for.
ClusterKind KindBelowATask(bool has_terminal, bool is_interactive) {
  const auto in_child = [](const auto& run) {
    const pid_t child = fork();
    if (child == 0) _exit(run());
    int status = 0;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 99;
  };
  return static_cast<ClusterKind>(in_child([&] {
    if (has_terminal) setsid();
    std::signal(SIGTSTP, is_interactive ? SIG_IGN : SIG_DFL);
    const Variables variables =
        Slurm({{"SLURM_PTY_PORT", "45418"},
               {"SLURM_TASK_PID", std::to_string(getpid())}});
    return in_child([&] {
      // tmux does this to its commands, so their own session tells nothing.
      setsid();
      std::signal(SIGTSTP, SIG_DFL);
      return static_cast<int>(DetectCluster(variables).value().kind);
    });
  }));
}

TEST(Cluster, TellsAnInteractiveShellFromTheTasksThatInheritItsVariables) {
  EXPECT_EQ(KindBelowATask(/*has_terminal=*/true, /*is_interactive=*/true),
            ClusterKind::kLocal);
  // `srun --pty script.sh`.
  EXPECT_EQ(KindBelowATask(/*has_terminal=*/true, /*is_interactive=*/false),
            ClusterKind::kSlurm);
  // Any `srun` without --pty that is typed in such a shell.
  for (const bool is_interactive : {false, true}) {
    EXPECT_EQ(KindBelowATask(/*has_terminal=*/false, is_interactive),
              ClusterKind::kSlurm);
  }
  EXPECT_EQ(Detected(Slurm({{"SLURM_PTY_PORT", "45418"}})).rank, 8);
}

TEST(Cluster, TakesAnyOrderOfLocalRanksOnOneNode) {
  const Cluster cluster =
      Detected(OpenMpi({{"OMPI_COMM_WORLD_LOCAL_RANK", "0"}}));
  EXPECT_EQ(cluster.local_rank, 0);
  EXPECT_EQ(cluster.master_address, "127.0.0.1");
}

TEST(Cluster, ReadsMpi) {
  EXPECT_THAT(Detected(OpenMpi()),
              FieldsAre(ClusterKind::kMpi, 1, 2, 1, 2, std::nullopt,
                        std::nullopt, "127.0.0.1", 29500, false, 0));
  EXPECT_THAT(Detected({{"PMI_RANK", "2"},
                        {"PMI_SIZE", "4"},
                        {"MPI_LOCALRANKID", "0"},
                        {"MPI_LOCALNRANKS", "2"},
                        {"MASTER_ADDR", "head"}}),
              FieldsAre(ClusterKind::kMpi, 2, 4, 0, 2, std::nullopt,
                        std::nullopt, "head", 29500, false, 0));
}

TEST(Cluster, TakesTheInnermostLauncher) {
  EXPECT_EQ(Detected(Slurm(Torchrun())).kind, ClusterKind::kTorchrun);
  EXPECT_EQ(Detected(OpenMpi(Torchrun())).kind, ClusterKind::kTorchrun);
  EXPECT_EQ(Detected(Slurm(OpenMpi())).kind, ClusterKind::kMpi);
  EXPECT_EQ(Detected(Slurm({{"PMI_RANK", "8"}, {"PMI_SIZE", "9"}})).kind,
            ClusterKind::kSlurm);
  EXPECT_EQ(Detected(Slurm({{"RANK", "8"}, {"WORLD_SIZE", "9"}})).kind,
            ClusterKind::kSlurm);
  EXPECT_EQ(Detected(Slurm({{"RANK", "17"}, {"WORLD_SIZE", "18"}})).rank, 17);
}

TEST(Cluster, NamesTheVariableThatIsWrong) {
  const std::pair<Variables, std::string> cases[] = {
      {Torchrun({{"RANK", "five"}}), "RANK is \"five\", and must be a whole"},
      {Torchrun({{"RANK", "-1"}}), "RANK is \"-1\""},
      {Torchrun({{"RANK", "1.0"}}), "RANK is \"1.0\""},
      {Torchrun({{"WORLD_SIZE", "0"}}), "WORLD_SIZE is \"0\""},
      {Torchrun({{"RANK", "8"}}), "RANK=8 must be less than WORLD_SIZE=8"},
      {Torchrun({{"LOCAL_RANK", "4"}}),
       "LOCAL_RANK=4 must be less than LOCAL_WORLD_SIZE=4"},
      {Torchrun({{"LOCAL_WORLD_SIZE", "9"}}), "LOCAL_WORLD_SIZE=9 must not"},
      {Torchrun({{"GROUP_RANK", "2"}}), "GROUP_RANK=2 must be less"},
      {Torchrun({{"GROUP_RANK", "0"}, {"GROUP_WORLD_SIZE", "1"}}),
       "WORLD_SIZE=8 must not exceed LOCAL_WORLD_SIZE=4"},
      {Torchrun({{"MASTER_PORT", "65536"}}), "MASTER_PORT is \"65536\""},
      {Torchrun({{"MASTER_ADDR", "head:1234"}}),
       "MASTER_ADDR is \"head:1234\""},
      {Torchrun({{"MASTER_ADDR", "gpu[1-2]"}}), "MASTER_ADDR is \"gpu[1-2]\""},
      {Torchrun({{"MASTER_ADDR", ""}}), "MASTER_ADDR is not set"},
      {Torchrun({{"TORCHELASTIC_USE_AGENT_STORE", "maybe"}}),
       "TORCHELASTIC_USE_AGENT_STORE is"},
      {{{"RANK", "0"}}, "WORLD_SIZE is not set, though RANK=0 is"},
      {{{"WORLD_SIZE", "2"}}, "RANK is not set, though WORLD_SIZE=2 is"},
      {Slurm({{"SLURM_NTASKS", ""}}), "SLURM_NTASKS is not set"},
      {Slurm({{"SLURM_STEP_ID", "x"}}), "SLURM_STEP_ID is \"x\""},
      {Slurm({{"SLURM_NODEID", "5"}}), "SLURM_NODEID=5 must be less"},
      {Slurm({{"SLURM_LOCALID", "1"}}), "SLURM_LOCALID=1 must be less"},
      {Slurm({{"SLURM_NNODES", "6"}}),
       "SLURM_NNODES=6 contradicts the number of nodes in "
       "SLURM_JOB_NODELIST=5"},
      {Slurm({{"SLURM_JOB_NODELIST", "gpu[01"}}),
       "SLURM_JOB_NODELIST is no host list"},
      {Slurm({{"SLURM_TASKS_PER_NODE", "2(x4"}}), "SLURM_TASKS_PER_NODE is"},
      {Slurm({{"SLURM_TASKS_PER_NODE", "2(x5)"}}),
       "SLURM_TASKS_PER_NODE adds up to 10"},
      {Slurm({{"RANK", "0"}}), "RANK=0 contradicts SLURM_PROCID=8"},
      {Slurm({{"RANK", "8"}, {"WORLD_SIZE", "1"}}), "WORLD_SIZE=1 contradicts"},
      {OpenMpi({{"OMPI_COMM_WORLD_SIZE", "4"}}), "MASTER_ADDR is not set"},
      {{{"PMI_RANK", "1"}}, "PMI_SIZE is not set"}};
  for (const auto& [variables, problem] : cases) {
    EXPECT_THAT(DetectCluster(variables).status().message(),
                HasSubstr(problem));
  }
}

TEST(Cluster, AnyVariablesAreRefusedByNameOrGiveAPlaceThatExists) {
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 6000; ++round) {
    Variables variables = std::array{Torchrun(), Slurm(), OpenMpi()}[round % 3];
    auto& [name, value] = *std::next(
        variables.begin(), static_cast<int>(random() % variables.size()));
    value = internal::Mutate(value, random);
    SCOPED_TRACE(testing::PrintToString(variables));
    const absl::StatusOr<Cluster> cluster = DetectCluster(variables);
    if (!cluster.ok()) {
      ASSERT_THAT(
          cluster.status().message(),
          testing::ContainsRegex("RANK|SIZE|MASTER_|SLURM_|TORCHELASTIC_"));
      continue;
    }
    ++accepted;
    ASSERT_THAT(cluster->rank, AllOf(Ge(0), Lt(cluster->world_size)));
    ASSERT_THAT(
        cluster->local_rank,
        AllOf(Ge(0),
              Lt(cluster->local_world_size.value_or(cluster->world_size))));
    ASSERT_THAT(cluster->node_rank.value_or(0),
                AllOf(Ge(0), Lt(cluster->nodes.value_or(cluster->world_size))));
    ASSERT_THAT(cluster->master_port, AllOf(Ge(0), Lt(65536)));
  }
  EXPECT_THAT(accepted, AllOf(Ge(100), Lt(5900)));
}

TEST(Cluster, ReadsTheVariablesOfThisProcess) {
  setenv("LOCKSTEP_TEST_VALUE", "a=b", /*replace=*/1);
  EXPECT_EQ(ProcessVariables().at("LOCKSTEP_TEST_VALUE"), "a=b");
}

}  // namespace
}  // namespace lockstep
