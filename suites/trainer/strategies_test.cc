// Every strategy reaches the weights and the metrics of one process.

#include <fstream>
#include <string>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "suites/models/models.h"

namespace lockstep {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// The last batch of 12 has one row, so some ranks get none.
constexpr int64_t kRows = 25;
constexpr int64_t kEpochs = 3;

void ExpectAsOneProcess(
    TrainerOptions options, int ranks,
    const c10::intrusive_ptr<c10d::ProcessGroup>& group = nullptr) {
  const Dataset data = MakeData(kRows);
  const Dataset held_out = MakeData(7);
  options.sampler = {.batch_size = 12 / ranks, .seed = 5};
  options.limits = {.epochs = kEpochs};
  const Portable<Regression> model = NewModel();
  Trainer trainer(options, group);
  const Metrics fitted = trainer.Fit(model, data, held_out);
  const Metrics tested = trainer.Test(model, data);

  model->to(at::kCPU);
  ExpectSameWeights(model->GetWeights(),
                    ReferenceFit(data, {.batch_size = 12, .seed = 5}, kEpochs));
  EXPECT_EQ(trainer.steps(), 3 * kEpochs);
  EXPECT_THAT(fitted.at("val_loss"), TensorNear(model->TrainingStep(held_out)));
  EXPECT_THAT(tested.at("test_loss"), TensorNear(model->TrainingStep(data)));
}

DIST_TEST(Single, IsThePlainLoop, Parent()) { ExpectAsOneProcess({}, 1); }

class Launched : public testing::TestWithParam<std::tuple<Strategy, int>> {};
INSTANTIATE_TEST_SUITE_P(, Launched,
                         testing::Combine(testing::Values(Strategy::kDdpSpawn,
                                                          Strategy::kDdpFork,
                                                          Strategy::kDdpCpu),
                                          testing::Values(2, 3)),
                         [](const auto& each) {
                           return absl::StrCat(NameOf(std::get<0>(each.param)),
                                               "_", std::get<1>(each.param));
                         });

DIST_TEST_P(Launched, ComesBackWithTheWeightsOfOneProcess,
            Parent(std::get<0>(GetParam()))) {
  const auto [strategy, ranks] = GetParam();
  ExpectAsOneProcess({.strategy = strategy, .devices = ranks}, ranks);
}

DIST_TEST(Ddp, UsesTheGroupThatItIsGiven,
          World(1, 2, 3).Backends(Backend::kGloo, Backend::kNccl)) {
  ExpectAsOneProcess({.strategy = Strategy::kDdp, .gpu = Device().is_cuda()},
                     WorldSize(), Group());
}

DIST_TEST(Ddp, ConnectsByTorchrunsVariablesOnLoopback, World(2, 4).NoGroup()) {
  ExpectAsOneProcess({.strategy = Strategy::kDdp}, WorldSize());
  ExpectAsOneProcess({.strategy = Strategy::kDdpCpu, .devices = WorldSize()},
                     WorldSize());

  std::ifstream table("/proc/net/tcp");
  EXPECT_THAT(
      std::vector(std::istream_iterator<std::string>(table), {}),
      Contains(absl::StrFormat("0100007F:%04X", DetectCluster()->master_port)));
}

// Makes this rank the only Slurm task on a node of its own.
void EnterSlurmNode() {
  SetVariables({{"RANK", ""},
                {"WORLD_SIZE", ""},
                {"SLURM_PROCID", absl::StrCat(Rank())},
                {"SLURM_NTASKS", "2"},
                {"SLURM_NODEID", absl::StrCat(Rank())},
                {"SLURM_LOCALID", "0"},
                {"SLURM_JOB_NODELIST", "node[1-2]"},
                {"SLURM_TASKS_PER_NODE", "1(x2)"}});
}

DIST_TEST(Ddp2, SplitsEachNodesBatchAmongItsDevices, World(2).NoGroup()) {
  EnterSlurmNode();
  ExpectAsOneProcess({.strategy = Strategy::kDdp2, .devices = 4}, 2);
}

class Counting : public Regression {
 public:
  at::Tensor TrainingStep(const Batch& batch) override {
    seen.emplace_back(this, batch[0].size(0));
    return Regression::TrainingStep(batch);
  }
  static inline std::vector<std::pair<const void*, int64_t>> seen;
};

DIST_TEST(Ddp2, GivesEachDeviceAModelOfItsOwn, Parent()) {
  const Portable<Counting> model = NewModel<Counting>();
  Trainer({.strategy = Strategy::kDdp2, .devices = 2}).Fit(model, MakeData(5));
  EXPECT_THAT(Counting::seen, testing::UnorderedElementsAre(
                                  testing::Pair(model.get(), 3),
                                  testing::Pair(testing::Ne(model.get()), 2)));
}

DIST_TEST(Ddp2, FollowsWhatACallbackUnfreezesOrPutsInEvalMode, Parent()) {
  const auto change = [](TrainingRun& run, const Probe::Notes&) {
    for (const at::Tensor& each : run.model->parameters())
      each.set_requires_grad(true);
    run.model->eval();
  };
  const auto fit = [&](int devices) {
    // In the first step, dropout zeroes all activations.
    const Portable<Regression> model = NewModel(/*dropout=*/1.0);
    model->hidden->weight.set_requires_grad(false);
    Trainer({.strategy = Strategy::kDdp2,
             .devices = devices,
             .limits = {.epochs = 2},
             .callbacks = {Probe::At(Probe::kBatchEnd, change)}})
        .Fit(model, MakeData(5));
    return model->GetWeights();
  };
  ExpectSameWeights(fit(2), fit(1));
}

DIST_TEST(Ddp2, RefusesAParameterThatACallbackAdds, Parent()) {
  const auto add = [](TrainingRun& run, const Probe::Notes&) {
    run.model->register_parameter("late", at::ones({1}));
  };
  Trainer trainer({.strategy = Strategy::kDdp2,
                   .devices = 2,
                   .limits = {.epochs = 2},
                   .callbacks = {Probe::At(Probe::kBatchEnd, add)}});
  EXPECT_THAT([&] { trainer.Fit(NewModel(), MakeData(5)); },
              testing::ThrowsMessage<c10::Error>(
                  testing::HasSubstr("added or removed during the fit")));
}

DIST_TEST(DdpSpawn, JoinsTheWorkersOfAllNodes, World(2).NoGroup()) {
  EnterSlurmNode();
  ExpectAsOneProcess({.strategy = Strategy::kDdpSpawn, .devices = 2}, 4);
}

DIST_TEST(Ddp, EvaluatesWithTheFirstRanksWeights, World(2)) {
  const Portable<Regression> model = NewModel();
  model->output->bias.detach() += Rank();
  const Metrics metrics = Trainer({.strategy = Strategy::kDdp}, Group())
                              .Validate(model, MakeData(3));
  EXPECT_THAT(metrics.at("val_loss"),
              TensorNear(NewModel()->TrainingStep(MakeData(3))));
}

class Communicating : public Regression {
  Metrics ValidationStep(const Batch& /*batch*/) override {
    std::vector<at::Tensor> ranks = {at::ones({}, at::kDouble)};
    Group()->allreduce(ranks)->wait();
    return {{"ranks", ranks[0]}};
  }
};

DIST_TEST(Ddp, EvaluatesOnARankWithoutRowsToo, World(2)) {
  Trainer trainer({.strategy = Strategy::kDdp, .sampler = {.batch_size = 1}},
                  Group());
  EXPECT_EQ(trainer.Validate(NewModel<Communicating>(), MakeData(3))
                .at("ranks")
                .item<double>(),
            2);
}

DIST_TEST(Ddp, TakesTheGpuOfItsLocalRankForAnUnboundGroup, World(2)) {
  Machine machine = ThisMachine();
  machine.gpus = 2;
  const ScopedMachine described(machine);
  const TrainerOptions options = {
      .strategy = Strategy::kDdp,
      .gpu = true,
      .callbacks = {Probe::At(Probe::kFitStart,
                              [](TrainingRun& run, const Probe::Notes&) {
                                throw std::domain_error(run.device.str());
                              })}};
  const auto fit = [&] {
    Trainer(options, Group()).Fit(NewModel(), MakeData(4));
  };
  EXPECT_THAT(fit,
              ThrowsMessage<std::domain_error>(absl::StrCat("cuda:", Rank())));
  SetVariables({{"RANK", ""}, {"WORLD_SIZE", ""}});
  EXPECT_THAT(fit, ThrowsMessage<std::invalid_argument>(
                       HasSubstr("setBoundDeviceId()")));
}

DIST_TEST(Ddp, ReportsTheLossOfTheWholeBatch, World(3)) {
  const Metrics metrics = Trainer({.strategy = Strategy::kDdp}, Group())
                              .Fit(NewModel(), MakeData(4));
  EXPECT_THAT(metrics.at("train_loss"),
              TensorNear(NewModel()->TrainingStep(MakeData(4))));
}

DIST_TEST(Ddp, RefusesRanksThatWouldWorkDifferently, World(2)) {
  const auto fit = [](const TrainerOptions& options, int64_t rows) {
    return [=] { Trainer(options, Group()).Fit(NewModel(), MakeData(rows)); };
  };
  EXPECT_THAT(fit({.strategy = Strategy::kDdp}, 8 + Rank()),
              ThrowsMessage<c10::Error>(HasSubstr(
                  "the number of rows: 8 on rank 0 and 9 on rank 1")));
  EXPECT_THAT(fit({.strategy = Strategy::kDdp,
                   .sampler = {.seed = static_cast<uint64_t>(Rank())}},
                  8),
              ThrowsMessage<c10::Error>(HasSubstr("differ in sampler.seed")));
}

DIST_TEST(Ddp, StopsAllRanksWhenOneAsksForIt, World(2)) {
  const auto stop = [](TrainingRun& run, const Probe::Notes&) {
    run.stop = run.rank == 1 && run.steps == 3;
  };
  const auto go_on = [](TrainingRun& run, const Probe::Notes&) {
    run.stop = false;
  };
  Trainer trainer({.strategy = Strategy::kDdp,
                   .sampler = {.batch_size = 1},
                   .limits = {.epochs = 9},
                   .callbacks = {Probe::At(Probe::kBatchEnd, stop),
                                 Probe::At(Probe::kBatchEnd, go_on)}},
                  Group());
  trainer.Fit(NewModel(), MakeData(4));
  EXPECT_EQ(trainer.steps(), 3);
  EXPECT_EQ(trainer.epochs(), 1);
}

DIST_TEST(OnGpus, EachStrategyReachesTheWeightsOfOneProcess,
          Parent().RunIf(MinGpus(2))) {
  ExpectAsOneProcess(
      {.strategy = Strategy::kDdpSpawn, .devices = 2, .gpu = true}, 2);
  ExpectAsOneProcess({.strategy = Strategy::kDdp2, .devices = 2, .gpu = true},
                     1);
  ExpectAsOneProcess({.gpu = true}, 1);
}

}  // namespace
}  // namespace lockstep
