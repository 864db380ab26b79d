// What a trainer's launched workers send back to their parent.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/train/internal/launched.h"
#include "suites/models/models.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using internal::Task;
using internal::WorkerOutput;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// The calls that this process's models have received.
int weights_asked = 0;
std::vector<Strictness> loads;

class Watched : public Regression {
 public:
  Weights GetWeights() const override {
    ++weights_asked;
    return Regression::GetWeights();
  }
  void LoadWeights(const Weights& weights, Strictness strictness) override {
    loads.push_back(strictness);
    Regression::LoadWeights(weights, strictness);
  }
};

struct Report {
  int weights_asked;
  std::optional<WorkerOutput> output;
};

Report WorkAndReport(const Worker& worker, const Task& task) {
  std::optional<WorkerOutput> output = internal::WorkOnTask(worker, task, {});
  return {weights_asked, std::move(output)};
}

Task TaskFor(TrainerStage stage) {
  return {
      stage, {.sampler = {.batch_size = 2}}, NewModel<Watched>(), MakeData(8)};
}

class Outputs : public EachStartMethod {};
LOCKSTEP_LAUNCHING_SUITE(Outputs);

TEST_P(Outputs, AllRanksAreAskedOnceAndEachNodesFirstAnswers) {
  std::vector<Launch<Report>> nodes;
  for (const int node : {0, 1}) {
    nodes.push_back(
        Launcher(
            {.ranks = 2,
             .start = GetParam(),
             .nodes = {.rank = node, .world_size = 2, .master_port = Port(0)}})
            .Start(WorkAndReport, TaskFor(TrainerStage::kFit)));
  }
  for (Launch<Report>& node : nodes) {
    const std::vector<Report> reports = node.Wait();
    EXPECT_EQ(reports[0].weights_asked, 1);
    EXPECT_EQ(reports[1].weights_asked, 1);
    EXPECT_FALSE(reports[1].output);
    ASSERT_TRUE(reports[0].output);
    ExpectSameWeights(ReadWeights(reports[0].output->weights_file.value()),
                      ReferenceFit(MakeData(8), {.batch_size = 8}, 1));
  }
}

TEST_P(Outputs, OnlyAFitNamesAWeightsFile) {
  for (const TrainerStage stage :
       {TrainerStage::kFit, TrainerStage::kValidate, TrainerStage::kTest}) {
    auto launch = On(2).Start(WorkAndReport, TaskFor(stage));
    const std::optional<fs::path> file =
        launch.Wait()[0].output.value().weights_file;
    ASSERT_EQ(file.has_value(), stage == TrainerStage::kFit);
    if (!file) continue;
    EXPECT_THAT(file->native(), EndsWith(".temp.ckpt"));
    EXPECT_TRUE(fs::is_regular_file(*file));
  }
}

TEST_P(Outputs, TheParentDeletesTheFileAndItsFolder) {
  const Task task = TaskFor(TrainerStage::kFit);
  auto launch = On(2).Start(WorkAndReport, task);
  const WorkerOutput output = launch.Wait()[0].output.value();
  const fs::path folder = output.weights_file.value().parent_path();
  ASSERT_TRUE(fs::exists(folder));
  TakeOutput(output, task);
  EXPECT_FALSE(fs::exists(folder));
}

class Launching : public testing::TestWithParam<Strategy> {
 protected:
  static TrainerOptions Options() {
    return {.strategy = GetParam(), .devices = 2, .sampler = {.batch_size = 2}};
  }
};
DIST_SUITE_P(Launching, Parent(GetParam()));
INSTANTIATE_TEST_SUITE_P(, Launching,
                         testing::Values(Strategy::kDdpSpawn,
                                         Strategy::kDdpFork),
                         testing::PrintToStringParamName());

TEST_P(Launching, TheParentLoadsTheWeightsOnceAndNotStrictly) {
  const Portable<Watched> model = NewModel<Watched>();
  TrainerOptions options = Options();
  options.callbacks = {
      Probe::At(Probe::kFitEnd, [](TrainingRun& run, const Probe::Notes&) {
        run.model->register_buffer("extra", at::ones(1));
        run.model->unregister_module("output");
      })};
  Trainer(options).Fit(model, MakeData(8));

  // Compute this only after the fit, because a backward pass initialises CUDA,
  // and a fork would then be refused.
  Weights expected = ReferenceFit(MakeData(8), {.batch_size = 4}, 1);
  for (const auto& item : NewModel()->output->named_parameters())
    expected["output." + item.key()] = item.value();
  EXPECT_THAT(loads, ElementsAre(Strictness::kLenient));
  ExpectSameWeights(model->GetWeights(), expected);
}

// 100 MiB.
at::Tensor Histogram() { return at::arange(int64_t{100} << 17, at::kDouble); }

class Large : public Regression {
 public:
  Large() { table = register_buffer("table", at::zeros({int64_t{25} << 20})); }
  Metrics ValidationStep(const Batch& batch) override {
    table[-1] += 1;
    return {{"val_loss", TrainingStep(batch)}, {"histogram", Histogram()}};
  }
  at::Tensor table;
};

TEST_P(Launching, ResultsMetricsAndTheBestPathComeBackAtAHundredMegabytes) {
  const Portable<Large> model = NewModel<Large>();
  TrainerOptions options = Options();
  options.checkpoint_dir = SharedDir();
  Trainer trainer(options);
  const Metrics returned = trainer.Fit(model, MakeData(4), MakeData(4));

  EXPECT_TRUE(returned.at("histogram").equal(Histogram()));
  EXPECT_TRUE(trainer.metrics().at("histogram").equal(Histogram()));
  EXPECT_THAT(trainer.metrics().at("val_loss"),
              TensorNear(model->TrainingStep(MakeData(4))));
  EXPECT_EQ(model->table[-1].item<int>(), 1);
  EXPECT_EQ(trainer.best_checkpoint(), SharedDir() / "best.ckpt");
  EXPECT_TRUE(fs::exists(trainer.best_checkpoint()));
}

TEST_P(Launching, ASecondFitIsRefusedWithTheReason) {
  const Portable<Regression> model = NewModel();
  const Dataset data = MakeData(8);
  Trainer trainer(Options());
  trainer.Fit(model, data);
  const Metrics tested = trainer.Test(model, data);
  EXPECT_THAT(tested.at("test_loss"), TensorNear(model->TrainingStep(data)));
  EXPECT_THAT([&] { trainer.Fit(model, data); },
              ThrowsMessage<std::logic_error>(
                  AllOf(HasSubstr("Fit() was called twice"),
                        HasSubstr("The optimizer's state ended with"))));
  EXPECT_EQ(trainer.steps(), 2);
}

}  // namespace
}  // namespace lockstep
