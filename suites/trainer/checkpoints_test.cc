// Saving a fit, and taking it up again.

#include <cmath>
#include <filesystem>
#include <fstream>
#include <string>

#include "ATen/CPUGeneratorImpl.h"
#include "suites/models/models.h"
#include "torch/optim/adam.h"
#include "torch/optim/sgd.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

fs::path Last() { return SharedDir() / "last.ckpt"; }

TrainerOptions Saving(TrainerLimits limits) {
  return {.sampler = {.batch_size = 2},
          .limits = limits,
          .checkpoint_dir = SharedDir()};
}

// Returns a model of zeros. Its fit gives the right result only if it loads the
// weights from a checkpoint.
Portable<Regression> BlankModel(double dropout = 0) {
  Portable<Regression> model = NewModel(dropout);
  for (const auto& [name, tensor] : model->GetWeights()) tensor.zero_();
  return model;
}

// Its state is deliberately not valid UTF-8.
class StepCounter : public Callback {
 public:
  void OnBatchEnd(TrainingRun& /*run*/) override { marks += '\xff'; }
  std::string SaveState() const override { return marks; }
  void LoadState(const std::string& state) override { marks = state; }
  std::string marks;
};

class Resuming : public testing::TestWithParam<Strategy> {};
INSTANTIATE_TEST_SUITE_P(, Resuming,
                         testing::Values(Strategy::kSingle, Strategy::kDdpSpawn,
                                         Strategy::kDdpFork),
                         testing::PrintToStringParamName());

DIST_TEST_P(Resuming, EndsAsAFitThatNeverStopped, Parent(GetParam())) {
  const auto seed_by_rank = [](TrainingRun& run, const Probe::Notes&) {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    generator.set_current_seed(run.rank);
  };
  const auto fit = [&](int64_t steps, const fs::path& resume_from) {
    const Portable<Regression> model = resume_from.empty()
                                           ? NewModel(/*dropout=*/0.3)
                                           : BlankModel(/*dropout=*/0.3);
    const Portable<StepCounter> counter = MakePortable<StepCounter>();
    TrainerOptions options = Saving({.steps = steps});
    options.strategy = GetParam();
    options.devices = GetParam() == Strategy::kSingle ? 1 : 2;
    options.callbacks = {Probe::At(Probe::kFitStart, seed_by_rank), counter};
    Trainer(options).Fit(model, MakeData(8), MakeData(3), resume_from);
    EXPECT_EQ(counter->marks.size(), steps);
    return model->GetWeights();
  };
  const Weights uninterrupted = fit(11, "");
  fs::remove(Last());
  fit(4, "");      // At the end of an epoch.
  fit(7, Last());  // Within an epoch.
  ExpectSameWeights(fit(11, Last()), uninterrupted);
}

class Checkpoints : public testing::Test {};
DIST_SUITE(Checkpoints, Parent());

TEST_F(Checkpoints, ResumeOnOtherRanksWithTheSameWholeBatch) {
  TrainerOptions options = Saving({.steps = 3});
  options.strategy = Strategy::kDdpSpawn;
  options.devices = 3;
  Trainer(options).Fit(NewModel(), MakeData(12));

  const Portable<Regression> model = BlankModel();
  EXPECT_THAT(
      [&] {
        Trainer(Saving({.epochs = 3})).Fit(model, MakeData(12), {}, Last());
      },
      ThrowsMessage<std::invalid_argument>(
          HasSubstr("within an epoch of 12 rows in batches of 6")));
  Trainer({.sampler = {.batch_size = 6}, .limits = {.epochs = 3}})
      .Fit(model, MakeData(12), {}, Last());
  ExpectSameWeights(model->GetWeights(),
                    ReferenceFit(MakeData(12), {.batch_size = 6}, 3));
}

TEST_F(Checkpoints, TheBestHasTheLowestMetricAlsoAcrossAResume) {
  const auto score = [](TrainingRun& run, const Probe::Notes&) {
    constexpr double kScores[] = {NAN, 5, 2, 4, 3};
    run.metrics["score"] = at::scalar_tensor(kScores[run.epochs - 1]);
  };
  TrainerOptions options = Saving({.epochs = 4});
  options.monitor = "score";
  options.callbacks = {Probe::At(Probe::kEpochEnd, score)};
  Trainer(options).Fit(NewModel(), MakeData(4));
  options.limits.epochs = 5;
  Trainer resumed(options);
  resumed.Fit(BlankModel(), MakeData(4), {}, Last());
  ExpectSameWeights(ReadWeights(resumed.best_checkpoint()),
                    ReferenceFit(MakeData(4), {.batch_size = 2}, 3));
  ExpectSameWeights(ReadWeights(Last()),
                    ReferenceFit(MakeData(4), {.batch_size = 2}, 5));
  EXPECT_EQ(std::ranges::distance(fs::directory_iterator(SharedDir())), 2);
}

TEST_F(Checkpoints, WithoutAMetricTheLastIsTheBest) {
  TrainerOptions options = Saving({});
  Trainer trainer(options);
  trainer.Fit(NewModel(), MakeData(4));
  EXPECT_EQ(trainer.best_checkpoint(), Last());
}

TEST_F(Checkpoints, AMisspeltMetricIsNamedAndTheEpochIsNotLost) {
  TrainerOptions options = Saving({});
  options.monitor = "loss";
  EXPECT_THAT(
      [&] { Trainer(options).Fit(NewModel(), MakeData(4)); },
      ThrowsMessage<std::invalid_argument>(HasSubstr(
          "\"loss\", but the metrics that are one number are: train_loss")));
  EXPECT_TRUE(fs::exists(Last()));
}

TEST_F(Checkpoints, AFolderThatCannotBeMadeIsRefusedBeforeTheFirstStep) {
  std::ofstream(SharedDir() / "file") << "x";
  Trainer trainer({.checkpoint_dir = SharedDir() / "file/folder"});
  EXPECT_THAT([&] { trainer.Fit(NewModel(), MakeData(4)); },
              ThrowsMessage<std::runtime_error>(HasSubstr("file/folder")));
  EXPECT_EQ(trainer.steps(), 0);
}

TEST_F(Checkpoints, OfAnEarlierFitAreKeptAndItsPartialFilesAreNot) {
  Trainer(Saving({})).Fit(NewModel(), MakeData(4));
  EXPECT_THAT(
      [] { Trainer(Saving({})).Fit(BlankModel(), MakeData(4)); },
      ThrowsMessage<std::invalid_argument>(HasSubstr("would write over")));

  const fs::path ours = SharedDir() / "best.ckpt.7-1.partial";
  const fs::path foreign = SharedDir() / "last.csv.partial";
  std::ofstream(ours) << "x";
  std::ofstream(foreign) << "x";
  const Portable<Regression> model = BlankModel();
  Trainer(Saving({.epochs = 2})).Fit(model, MakeData(4), {}, Last());
  ExpectSameWeights(model->GetWeights(),
                    ReferenceFit(MakeData(4), {.batch_size = 2}, 2));
  EXPECT_FALSE(fs::exists(ours));
  EXPECT_TRUE(fs::exists(foreign));
}

TEST_F(Checkpoints, ThatAreDamagedOrForeignChangeNothing) {
  Trainer(Saving({})).Fit(NewModel(), MakeData(4));
  const auto expect_refused = [](const Portable<TrainableModule>& model,
                                 const std::string& problem) {
    const Weights before = CopyOf(model->GetWeights());
    EXPECT_THAT([&] { Trainer({}).Fit(model, MakeData(4), {}, Last()); },
                ThrowsMessage<std::exception>(HasSubstr(problem)));
    ExpectSameWeights(model->GetWeights(), before);
  };
  const Portable<Regression> longer = NewModel();
  longer->register_buffer("extra", at::ones(1));
  expect_refused(longer, "they lack \"extra\"");
  const Portable<Regression> wider = NewModel();
  wider->output->weight.set_data(at::ones({5, 6}, at::kDouble));
  expect_refused(
      wider,
      "\"output.weight\" has the shape [4, 6], and the module needs [5, 6]");

  fs::resize_file(Last(), fs::file_size(Last()) - 1);
  expect_refused(NewModel(), "last.ckpt is truncated");
  std::ofstream(Last()) << "PK";
  expect_refused(NewModel(), "last.ckpt is not a lockstep-checkpoint file");
  fs::remove(Last());
  expect_refused(NewModel(), "No such file");
}

class WithAdam : public Regression {
 public:
  std::unique_ptr<torch::optim::Optimizer> MakeOptimizer() override {
    return std::make_unique<torch::optim::Adam>(parameters());
  }
};

TEST_F(Checkpoints, OfAnotherOptimizerChangeNothing) {
  Trainer(Saving({})).Fit(NewModel(), MakeData(4));
  const Portable<WithAdam> model = NewModel<WithAdam>();
  EXPECT_THAT(
      [&] { Trainer({}).Fit(model, MakeData(4), {}, Last()); },
      ThrowsMessage<std::invalid_argument>(HasSubstr(
          "is for torch::optim::SGD, and the model has torch::optim::Adam")));
  ExpectSameWeights(model->GetWeights(), NewModel()->GetWeights());
}

class WithLayersSwapped : public Regression {
 public:
  std::unique_ptr<torch::optim::Optimizer> MakeOptimizer() override {
    return std::make_unique<torch::optim::SGD>(
        std::vector{output->weight, output->bias, hidden->weight, hidden->bias},
        0.1);
  }
};

TEST_F(Checkpoints, OfOtherParameterGroupsChangeNothing) {
  Trainer(Saving({})).Fit(NewModel(), MakeData(4));
  const Portable<WithLayersSwapped> model = NewModel<WithLayersSwapped>();
  EXPECT_THAT([&] { Trainer({}).Fit(model, MakeData(4), {}, Last()); },
              ThrowsMessage<std::invalid_argument>(HasSubstr(
                  "is for the parameter groups [hidden.weight, hidden.bias, "
                  "output.weight, "
                  "output.bias], and the model has [output.weight, ")));
  ExpectSameWeights(model->GetWeights(), NewModel()->GetWeights());
}

// The file is the last.ckpt of Saving({.steps = 3}) on NewModel() and
// MakeData(4), with a StepCounter. Never regenerate it.
TEST_F(Checkpoints, OfFormatVersionOneStillResume) {
  const Portable<Regression> model = BlankModel();
  const Portable<StepCounter> counter = MakePortable<StepCounter>();
  Trainer({.sampler = {.batch_size = 2},
           .limits = {.epochs = 3},
           .callbacks = {counter}})
      .Fit(model, MakeData(4), {}, "suites/trainer/version_1.ckpt");
  ExpectSameWeights(model->GetWeights(),
                    ReferenceFit(MakeData(4), {.batch_size = 2}, 3));
  EXPECT_EQ(counter->marks.size(), 6);
}

}  // namespace
}  // namespace lockstep
