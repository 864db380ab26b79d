// When a trainer calls the hooks of its RPC plugin.

#include <filesystem>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "lockstep/train/tensor_pipe_plugin.h"
#include "suites/models/models.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// The standard plugin, except that its workers train. It counts the calls of
// each hook in its rank's row of `counts`.
class Counting : public TensorPipePlugin {
 public:
  enum Hook { kSave, kConnect, kStep, kIsMain, kExit, kBarrier, kHooks };

  explicit Counting(at::Tensor counts) : counts_(std::move(counts)) {}

  bool WorkersReturn() override { return false; }
  bool IsMainProcess(const TrainingRun& run) override {
    Count(kIsMain, run);
    return TensorPipePlugin::IsMainProcess(run);
  }
  void OnMainConnected(TrainingRun& run) override { Count(kConnect, run); }
  void OnWorkerExit(TrainingRun& run) override {
    Count(kExit, run);
    TensorPipePlugin::OnWorkerExit(run);
  }
  void StepWorkers(TrainingRun& run) override {
    Count(kStep, run);
    TensorPipePlugin::StepWorkers(run);
  }
  void SaveModel(TrainingRun& run, const std::filesystem::path& path,
                 absl::FunctionRef<void()> save) override {
    Count(kSave, run);
    TensorPipePlugin::SaveModel(run, path, save);
  }
  void Barrier(TrainingRun& run) override {
    Count(kBarrier, run);
    TensorPipePlugin::Barrier(run);
  }

 private:
  void Count(Hook hook, const TrainingRun& run) {
    counts_[run.rank][hook] += 1;
  }

  const at::Tensor counts_;
};

at::Tensor NoCounts() { return at::zeros({2, Counting::kHooks}, at::kInt); }

std::vector<int> CountsOf(const at::Tensor& counts, int rank) {
  const int* row = counts[rank].data_ptr<int>();
  return {row, row + Counting::kHooks};
}

class AtFitStart : public testing::TestWithParam<Strategy> {};
INSTANTIATE_TEST_SUITE_P(, AtFitStart,
                         testing::Values(Strategy::kDdpCpu, Strategy::kDdp,
                                         Strategy::kDdp2, Strategy::kDdpSpawn),
                         testing::PrintToStringParamName());

void CheckPluginAndStop(TrainingRun& run, const Probe::Notes& /*notes*/) {
  EXPECT_NE(dynamic_cast<Counting*>(run.rpc_plugin), nullptr);
  EXPECT_FALSE(run.group);
  EXPECT_TRUE(run.model->parameters()[0].is_cpu());
  ExpectSameWeights(run.model->GetWeights(), NewModel()->GetWeights());
  throw std::domain_error(c10::str("stopped on ", run.device.type(),
                                   " in a world of ", run.world_size));
}

// The other task never starts, and there is no GPU.
DIST_TEST_P(AtFitStart, TheGivenPluginIsInForce,
            Parent().RunIf(BuiltWith(Feature::kRpc))) {
  const Strategy strategy = GetParam();
  const bool task_per_node =
      strategy == Strategy::kDdp2 || strategy == Strategy::kDdpSpawn;
  SetVariables({{"SLURM_JOB_NAME", "train"},
                {"SLURM_NTASKS", "2"},
                {"SLURM_PROCID", "0"},
                {"SLURM_LOCALID", "0"},
                {"SLURM_NODEID", "0"},
                {"SLURM_TASKS_PER_NODE", task_per_node ? "1(x2)" : "2"}});
  Machine machine = ThisMachine();
  machine.gpus = 2;
  const ScopedMachine described(machine);

  Trainer trainer(
      {.strategy = strategy,
       .devices = 2,
       .gpu = strategy != Strategy::kDdpCpu,
       .callbacks = {Probe::At(Probe::kFitStart, CheckPluginAndStop)},
       .rpc_plugin = MakePortable<Counting>(NoCounts())});
  const std::map<Strategy, std::string> expected = {
      {Strategy::kDdpCpu, "stopped on cpu in a world of 2"},
      {Strategy::kDdp, "stopped on cuda in a world of 2"},
      {Strategy::kDdp2, "stopped on cuda in a world of 2"},
      {Strategy::kDdpSpawn, "stopped on cuda in a world of 4"}};
  EXPECT_THAT([&] { trainer.Fit(NewModel(), MakeData(8)); },
              ThrowsMessage<std::exception>(HasSubstr(expected.at(strategy))));
}

// 2 epochs of 2 batches on two ranks.
at::Tensor FitAndCount(Strategy strategy, bool gpu,
                       const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const at::Tensor counts = NoCounts();
  const Portable<Regression> model = NewModel();
  Trainer({.strategy = strategy,
           .devices = 2,
           .gpu = gpu,
           .sampler = {.batch_size = 2},
           .limits = {.epochs = 2},
           .checkpoint_dir = SharedDir(),
           .rpc_plugin = MakePortable<Counting>(counts)},
          group)
      .Fit(model, MakeData(8));
  ExpectSameWeights(model->GetWeights(),
                    ReferenceFit(MakeData(8), {.batch_size = 4}, 2));
  return counts;
}

// Saves, connects, worker steps, is-main queries, exits and barriers.
auto HasTheCountsOf(int rank) {
  return rank == 0 ? ElementsAre(2, 1, 4, 5, 0, 2)
                   : ElementsAre(2, 0, 0, 5, 1, 2);
}

DIST_TEST(Hooks, AreCountedInLaunchedWorkers,
          Parent().RunIf(BuiltWith(Feature::kRpc))) {
  const at::Tensor counts =
      FitAndCount(Strategy::kDdpSpawn, /*gpu=*/false, nullptr);
  EXPECT_THAT(CountsOf(counts, 0), HasTheCountsOf(0));
  EXPECT_THAT(CountsOf(counts, 1), HasTheCountsOf(1));
}

DIST_TEST(Hooks, AreCountedInRanksThatExist,
          World(2).RunIf(BuiltWith(Feature::kRpc))) {
  EXPECT_THAT(
      CountsOf(FitAndCount(Strategy::kDdp, /*gpu=*/false, Group()), Rank()),
      HasTheCountsOf(Rank()));
}

DIST_TEST(Hooks, AreCountedOnNccl,
          World(2)
              .Backends(Backend::kNccl)
              .RunIf(MinGpus(2), BuiltWith(Feature::kRpc), Standalone())) {
  EXPECT_THAT(
      CountsOf(FitAndCount(Strategy::kDdp, /*gpu=*/true, Group()), Rank()),
      HasTheCountsOf(Rank()));
}

class FixedAnswers : public RpcPlugin {
 public:
  FixedAnswers(bool is_main, bool workers_return)
      : is_main_(is_main), workers_return_(workers_return) {}
  bool IsMainProcess(const TrainingRun& /*run*/) override { return is_main_; }
  bool WorkersReturn() override { return workers_return_; }

 private:
  const bool is_main_;
  const bool workers_return_;
};

DIST_TEST(Hooks, ThatWouldHangTheRanksAreRefused, World(2)) {
  const auto fit = [](bool is_main, bool workers_return) {
    return [=] {
      Trainer(
          {.strategy = Strategy::kDdp,
           .rpc_plugin = MakePortable<FixedAnswers>(is_main, workers_return)},
          Group())
          .Fit(NewModel(), MakeData(4));
    };
  };
  EXPECT_THAT(fit(true, false), ThrowsMessage<c10::Error>(
                                    HasSubstr("takes 2 ranks for the main")));
  EXPECT_THAT(fit(Rank() == 0, Rank() == 1),
              ThrowsMessage<c10::Error>(HasSubstr("differs between")));
  EXPECT_THAT(fit(Rank() == 1, true),
              ThrowsMessage<c10::Error>(HasSubstr("must be rank 0")));
  EXPECT_NO_THROW(fit(Rank() == 1, false)());
}

}  // namespace
}  // namespace lockstep
