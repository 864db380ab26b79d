// Limits, callbacks, metrics and the progress line.

#include <fcntl.h>
#include <pty.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "suites/models/models.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;
using ::testing::ThrowsMessage;

class Training : public testing::Test {};
DIST_SUITE(Training, Parent());

TEST_F(Training, EndsAtTheFirstLimit) {
  // An epoch has 4 batches.
  const std::pair<TrainerLimits, std::pair<int, int>> cases[] = {
      {{}, {1, 4}},
      {{.epochs = 0}, {0, 0}},
      {{.steps = 9}, {2, 9}},
      {{.steps = 8}, {2, 8}},
      {{.epochs = 2, .steps = 99}, {2, 8}},
      {{.epochs = 99, .steps = 5}, {1, 5}},
      {{.epochs = 3, .train_batches = 2}, {3, 6}}};
  for (const auto& [limits, expected] : cases) {
    Trainer trainer({.sampler = {.batch_size = 2}, .limits = limits});
    trainer.Fit(NewModel(), MakeData(7));
    EXPECT_THAT(expected, testing::Pair(trainer.epochs(), trainer.steps()));
  }
}

TEST_F(Training, ASecondFitGoesOnWhereTheFirstEnded) {
  const Portable<Regression> model = NewModel();
  Trainer trainer({.sampler = {.batch_size = 2}, .limits = {.steps = 5}});
  trainer.Fit(model, MakeData(7));
  trainer.limits() = {.epochs = 3};
  trainer.Fit(model, MakeData(7));
  const Weights expected = ReferenceFit(MakeData(7), {.batch_size = 2}, 3);
  ExpectSameWeights(model->GetWeights(), expected);

  const Portable<Regression> another = NewModel();
  trainer.Fit(another, MakeData(7));
  ExpectSameWeights(another->GetWeights(), expected);
}

TEST_F(Training, EvaluatesInEvalModeAndWithinItsLimit) {
  const Portable<Regression> model = NewModel(/*dropout=*/0.5);
  model->hidden->eval();
  Trainer trainer(
      {.sampler = {.batch_size = 2}, .limits = {.eval_batches = 2}});
  const Metrics validated = trainer.Validate(model, MakeData(9));
  EXPECT_THAT(validated.at("val_loss"),
              TensorNear(NewModel()->TrainingStep(MakeData(4))));
  EXPECT_TRUE(model->is_training());
  EXPECT_FALSE(model->hidden->is_training());
  EXPECT_THAT(trainer.Test(model, MakeData(3)), ElementsAre(Key("test_loss")));
  EXPECT_THAT(trainer.metrics(),
              ElementsAre(Key("test_loss"), Key("val_loss")));
}

class HookLog : public Callback {
 public:
  void OnFitStart(TrainingRun& run) override { Note("start", run); }
  void OnBatchEnd(TrainingRun& run) override { Note("batch", run); }
  void OnEvaluationEnd(TrainingRun& run) override { Note("evaluation", run); }
  void OnEpochEnd(TrainingRun& run) override { Note("epoch", run); }
  void OnFitEnd(TrainingRun& run) override { Note("end", run); }
  std::string SaveState() const override { return text_; }
  void LoadState(const std::string& state) override { text_ = state; }

 private:
  void Note(const char* hook, const TrainingRun& run) {
    absl::StrAppend(&text_, hook, run.epochs, run.steps, " ");
  }
  std::string text_;
};

TEST_F(Training, CallsItsCallbacksInOrderAndGetsTheirStateBack) {
  for (const Strategy strategy : {Strategy::kSingle, Strategy::kDdpSpawn}) {
    const Portable<HookLog> hook_log = MakePortable<HookLog>();
    hook_log->LoadState("parent ");
    Trainer trainer({.strategy = strategy,
                     .sampler = {.batch_size = 2},
                     .limits = {.steps = 3},
                     .callbacks = {hook_log}});
    trainer.Fit(NewModel(), MakeData(4), MakeData(2));
    EXPECT_EQ(hook_log->SaveState(),
              "parent start00 batch01 batch02 evaluation02 epoch12 batch13 "
              "evaluation13 end13 ");
  }
}

TEST_F(Training, RefusesWhatMakesNoSense) {
  const auto refuses = [](const std::string& problem) {
    return ThrowsMessage<std::invalid_argument>(HasSubstr(problem));
  };
  const std::pair<TrainerOptions, std::string> options[] = {
      {{.sampler = {.batch_size = 0}}, "sampler.batch_size is 0"},
      {{.limits = {.steps = -1}}, "limits.steps is -1"},
      {{.limits = {.train_batches = 0}}, "limits.train_batches is 0"},
      {{.callbacks = {Portable<Callback>()}}, "a callback is null"},
      {{.rpc_plugin = MakePortable<RpcPlugin>()},
       "a strategy other than single"},
      {{.sampler = {.drop_last = true}}, "drop_last leaves no batch"}};
  for (const auto& [each, problem] : options) {
    EXPECT_THAT([&] { Trainer(each).Fit(NewModel(), MakeData(4)); },
                refuses(problem));
  }
  const std::pair<Dataset, std::string> data[] = {
      {{}, "has no tensor"},
      {MakeData(0), "tensor 0 of the data has no rows"},
      {{at::ones({3, 4}), at::ones({2, 4})},
       "tensor 1 of the data has 2 rows"}};
  for (const auto& [each, problem] : data) {
    EXPECT_THAT([&] { Trainer({}).Fit(NewModel(), each); }, refuses(problem));
  }
  SetVariables({{"RANK", "one"}});
  EXPECT_THAT([] { Trainer({.strategy = Strategy::kDdp}); },
              refuses("RANK is \"one\""));
}

// Runs a fit with stderr redirected to `writer`, and returns what it printed.
std::string Printed(int reader, int writer, TrainerOptions options) {
  options.sampler.batch_size = 2;
  options.limits.epochs = 2;
  const int earlier = dup(STDERR_FILENO);
  dup2(writer, STDERR_FILENO);
  Trainer(options).Fit(NewModel(), MakeData(8), MakeData(2));
  dup2(earlier, STDERR_FILENO);
  close(writer);
  std::string text;
  for (char c; read(reader, &c, 1) == 1;) text += c;
  return text;
}

std::string OnATerminal(uint16_t columns, const TrainerOptions& options) {
  const winsize size = {.ws_row = 24, .ws_col = columns};
  int reader;
  int writer;
  EXPECT_EQ(openpty(&reader, &writer, nullptr, nullptr, &size), 0);
  return Printed(reader, writer, options);
}

TEST_F(Training, ShowsOneProgressLineAndOnlyOnATerminal) {
  EXPECT_THAT(OnATerminal(80, {.strategy = Strategy::kDdpSpawn, .devices = 2}),
              testing::MatchesRegex("\repoch 1/2  batch 1/2  train_loss [^\n]*"
                                    "\repoch 2/2  batch 2/2  train_loss "
                                    "[0-9.]+  val_loss [0-9.]+ *\r\n"));
  EXPECT_THAT(OnATerminal(10, {}), testing::EndsWith("\repoch 2/2\r\n"));
  const auto log = [](TrainingRun&, const Probe::Notes&) {
    std::fputs("log\n", stderr);
  };
  EXPECT_THAT(
      OnATerminal(80, {.callbacks = {Probe::At(Probe::kEpochEnd, log)}}),
      testing::ContainsRegex("val_loss [0-9.]+ *\r +\rlog\r\n\repoch 2/2"));
  EXPECT_EQ(OnATerminal(80, {.progress = false}), "");
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  EXPECT_EQ(Printed(ends[0], ends[1], {}), "");
}

}  // namespace
}  // namespace lockstep
