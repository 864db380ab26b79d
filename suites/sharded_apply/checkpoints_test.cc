// Full and sharded checkpoints.

#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

#include "lockstep/parallel/sharded_checkpoint.h"
#include "suites/models/sharding_checks.h"
#include "torch/nn/modules/container/sequential.h"
#include "torch/optim.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
namespace optim = torch::optim;
using ::testing::SizeIs;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using MakeOptimizer = std::function<std::shared_ptr<optim::Optimizer>(
    const std::vector<at::Tensor>&)>;

// A model with its optimizer. The model is not sharded if `group` is null.
struct Training {
  explicit Training(const GroupPtr& group, const MakeOptimizer& make = Adam,
                    Sharding sharding = Sharding::kFull,
                    ExampleKind kind = ExampleKind::kTransformer)
      : group(group),
        kind(kind),
        example(group
                    ? MakeTrainableExample(kind, {group, {sharding}}, Float64())
                    : MakeExample(kind, std::nullopt, Float64())),
        optimizer(make(model().parameters())) {}

  torch::nn::Module& model() const { return *example.root; }

  void Step(uint64_t seed) const {
    const Batch batch = ExampleBatch(kind, Float64(), seed);
    optimizer->zero_grad();
    example.loss(group ? OwnRows(batch, group) : batch).backward();
    optimizer->step();
  }

  GroupPtr group;
  ExampleKind kind;
  ExampleModel example;
  std::shared_ptr<optim::Optimizer> optimizer;
};

std::vector<fs::path> FilesIn(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

// Lets rank 0 alone do something to the files.
void OnRankZero(const std::function<void()>& action) {
  Sync();
  if (Rank() == 0) action();
  Sync();
}

class Checkpoints : public ShardingTest,
                    public testing::WithParamInterface<std::string> {
 protected:
  static bool IsFull() { return GetParam() == "full"; }

  void Save(const Training& training, bool with_optimizer = true) const {
    (IsFull() ? SaveFullCheckpoint : SaveShardedCheckpoint)(
        training.model(), path_,
        with_optimizer ? training.optimizer.get() : nullptr);
  }

  void Load(const Training& training) const {
    LoadCheckpoint(training.model(), path_, training.optimizer.get());
  }

  // The file with rank 1's pieces.
  fs::path FileOfRankOne() const {
    if (IsFull()) return path_;
    const std::vector<fs::path> files = FilesIn(path_);
    return *std::ranges::find_if(files, [](const fs::path& file) {
      return file.native().ends_with("rank1.shard");
    });
  }

  // Expects the load to throw, and training to continue as if it had not been
  // attempted.
  template <typename... Texts>
  void ExpectRefusal(const Texts&... texts) const {
    const Training training(Group());
    const Training untouched(nullptr);
    for (const Training* each : {&training, &untouched}) each->Step(7);
    EXPECT_THAT([&] { Load(training); }, Refuses("LoadCheckpoint", texts...));
    for (const Training* each : {&training, &untouched}) each->Step(8);
    EXPECT_TRUE(SameState(training.model(), untouched.model(), kRounding));
  }

  const fs::path path_ = SharedDir() / "a folder" / "model";
};
INSTANTIATE_TEST_SUITE_P(, Checkpoints, testing::Values("full", "sharded"),
                         [](const auto& kind) { return kind.param; });

DIST_TEST_P(Checkpoints, SavedOnFourRanksLoadOnThreeOnOneAndIntoThePlainModel,
            ShardingTest::Worlds({4})) {
  for (const ExampleKind kind :
       {ExampleKind::kNested, ExampleKind::kTransformer}) {
    const Training saved(Group(), Adam, Sharding::kFull, kind);
    const Training reference(nullptr, Adam, {}, kind);
    for (const Training* each : {&saved, &reference}) each->Step(1);
    Save(saved);
    const Training exact(nullptr, Adam, {}, kind);
    Load(exact);
    EXPECT_TRUE(SameState(saved.model(), exact.model()));

    const GroupPtr three = NewGroup({1, 2, 3});
    const GroupPtr one = NewGroup({0});
    const Training resumed(three ? three : one, Adam, Sharding::kFull, kind);
    const Training replicated(Group(), Adam, Sharding::kNone, kind);
    reference.Step(2);
    for (const Training* each : {&resumed, &replicated}) {
      Load(*each);
      each->Step(2);
      EXPECT_TRUE(SameState(each->model(), reference.model(), kRounding));
    }
    exact.Step(2);
    EXPECT_TRUE(SameState(exact.model(), reference.model(), kRounding));
  }
}

DIST_TEST_P(Checkpoints, CarryTheStateOfEveryStockOptimizer,
            ShardingTest::Worlds({1, 2, 3})) {
  using Parameters = const std::vector<at::Tensor>&;
  const std::map<std::string, MakeOptimizer> optimizers = {
      {"SGD", Momentum},
      {"AdamW",
       [](Parameters all) {
         return std::make_shared<optim::AdamW>(
             all, optim::AdamWOptions().amsgrad(true));
       }},
      {"RMSprop",
       [](Parameters all) {
         return std::make_shared<optim::RMSprop>(
             all, optim::RMSpropOptions().momentum(0.5).centered(true));
       }},
      {"Adagrad", [](Parameters all) {
         return std::make_shared<optim::Adagrad>(
             all, optim::AdagradOptions().lr_decay(0.5));
       }}};
  for (const auto& [name, make] : optimizers) {
    const Training saved(Group(), make, Sharding::kFull, ExampleKind::kNested);
    const Training resumed(Group(), make, Sharding::kFull,
                           ExampleKind::kNested);
    for (const int steps : {0, 2}) {
      for (int step = 0; step < steps; ++step) saved.Step(step);
      Save(saved);
      resumed.Step(9);
      Load(resumed);
      for (const Training* each : {&saved, &resumed}) each->Step(3);
      EXPECT_TRUE(SameState(resumed.model(), saved.model()))
          << name << " after " << steps;
    }
  }
}

DIST_TEST_P(Checkpoints, OfAPlainModelLoadIntoAShardedOne,
            ShardingTest::Worlds({3})) {
  const Training plain(nullptr);
  plain.Step(1);
  plain.model().buffers()[1].add_(int64_t{1} << 60);
  OnRankZero([&] { Save(plain, /*with_optimizer=*/false); });
  const Training sharded(Group());
  EXPECT_THAT([&] { Load(sharded); },
              Refuses("state of no optimizer", "into Adam"));
  LoadCheckpoint(sharded.model(), path_);
  EXPECT_TRUE(SameState(sharded.model(), plain.model()));
}

DIST_TEST_P(Checkpoints, ThatAreDamagedOrForeignChangeNothing,
            ShardingTest::Worlds({2})) {
  ExpectRefusal(path_.native(), "No such file");
  Save(Training(Group()));
  const fs::path file = FileOfRankOne();
  OnRankZero([&] { std::fstream(file).seekp(-9, std::ios::end).put('x'); });
  ExpectRefusal(file.native(), "checksum");
  OnRankZero([&] { fs::resize_file(file, fs::file_size(file) - 1); });
  ExpectRefusal(file.native(), "is truncated",
                IsFull() ? "on rank 0" : "on rank 1");
  OnRankZero([&] { std::ofstream(file) << "PK and so on"; });
  ExpectRefusal(file.native(), "is not a lockstep-");
  const char* const kind =
      IsFull() ? "lockstep-full-checkpoint" : "lockstep-shard";
  OnRankZero([&] { std::ofstream(file) << kind << " 1 0 0\n"; });
  ExpectRefusal(file.native(), "does not hold what");
  OnRankZero([&] { std::ofstream(file) << kind << " 3 0 0\n"; });
  ExpectRefusal("version 3");

  Save(Training(Group(), Adam, Sharding::kFull, ExampleKind::kNested));
  ExpectRefusal("lacks \"embedding.weight\"");
  Save(Training(Group(), Momentum));
  ExpectRefusal("state of SGD");
  OnRankZero([&] {
    fs::remove_all(path_);
    fs::create_directory(path_);
  });
  ExpectRefusal("no sharded checkpoint was completed");
}

DIST_TEST_P(Checkpoints, StayWholeWhenASaveFails, ShardingTest::Worlds({3})) {
  const Training training(Group());
  const Training earlier(nullptr);
  Save(training);
  const size_t files = IsFull() ? 1 : 4;
  const fs::path folder = IsFull() ? path_.parent_path() : path_;
  training.Step(1);

  // As if the disk of one rank that writes were full.
  rlimit limit;
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit small = {100, limit.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  if (Rank() == (IsFull() ? 0 : 2)) setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_THAT([&] { Save(training); },
              Refuses("was not saved", "File too large"));
  setrlimit(RLIMIT_FSIZE, &limit);
  Sync();
  EXPECT_THAT(FilesIn(folder), SizeIs(files));
  const Training loaded(Group());
  Load(loaded);
  EXPECT_TRUE(SameState(loaded.model(), earlier.model()));

  // A save removes the old shards and the partial files of a killed save, and
  // nothing else.
  OnRankZero([&] {
    std::ofstream(folder / "notes.shard") << "mine";
    if (!IsFull())
      std::ofstream(folder / "lockstep-00-rank7.shard.1-2.partial") << "half";
  });
  Save(training);
  EXPECT_THAT(FilesIn(folder), SizeIs(files + 1));
  Load(loaded);
  EXPECT_TRUE(SameState(loaded.model(), training.model()));
}

DIST_TEST_P(Checkpoints, MayBeSavedByAllReplicasAtOnce,
            ShardingTest::Worlds({4})) {
  const Training plain(nullptr, Adam, {}, ExampleKind::kNested);
  for (int round = 0; round < 5; ++round) {
    Save(plain);
    Sync();
    EXPECT_NO_THROW(Load(plain));
    Sync();
  }
}

DIST_TEST_P(Checkpoints, MustBeTheSameForAllRanks, ShardingTest::Worlds({2})) {
  const Training training(Group());
  const fs::path stale = SharedDir() / "stale";
  Save(training);
  OnRankZero([&] { fs::rename(path_, stale); });
  training.Step(1);
  Save(training);
  EXPECT_THAT(
      [&] { LoadCheckpoint(training.model(), Rank() == 0 ? path_ : stale); },
      Refuses("ranks 0 and 1 have read different checkpoints"));
}

// The first parameter is in a group of its own.
template <typename Optimizer, typename Options>
std::shared_ptr<Optimizer> InTwoGroups(const torch::nn::Module& model,
                                       const Options& first,
                                       const Options& others) {
  const std::vector<at::Tensor> all = model.parameters();
  auto optimizer = std::make_shared<Optimizer>(std::vector{all[0]}, first);
  optimizer->add_param_group({std::vector(all.begin() + 1, all.end()),
                              std::make_unique<Options>(others)});
  return optimizer;
}

DIST_TEST_P(Checkpoints, CarryEveryOptionOfEachParameterGroup,
            ShardingTest::Worlds({2})) {
  const Sharded unit(torch::nn::Linear(3, 2), Group());
  const auto check = [&]<typename Optimizer, typename Options>(
                         std::type_identity<Optimizer>,
                         const Options& options) {
    const auto saved = InTwoGroups<Optimizer>(*unit, options, Options(0.25));
    (IsFull() ? SaveFullCheckpoint : SaveShardedCheckpoint)(*unit, path_,
                                                            saved.get());
    const auto loaded = InTwoGroups<Optimizer>(*unit, Options(1), Options(1));
    const auto& first =
        dynamic_cast<const Options&>(loaded->param_groups()[0].options());
    LoadCheckpoint(*unit.ptr(), path_, loaded.get());
    EXPECT_TRUE(first == options) << typeid(Options).name();
    EXPECT_EQ(loaded->param_groups()[1].options().get_lr(), 0.25);

    Optimizer one_group(unit->parameters(), Options(1));
    EXPECT_THAT([&] { LoadCheckpoint(*unit.ptr(), path_, &one_group); },
                Refuses("different optimizer options for \"bias\" and"));
    EXPECT_EQ(one_group.param_groups()[0].options().get_lr(), 1);
  };
  const auto adam = [](auto options) {
    return options.betas({0.1, 0.2}).eps(0.3).weight_decay(0.4).amsgrad(true);
  };
  check(std::type_identity<optim::Adam>(), adam(optim::AdamOptions(0.5)));
  check(std::type_identity<optim::AdamW>(), adam(optim::AdamWOptions(0.5)));
  check(std::type_identity<optim::SGD>(),
        optim::SGDOptions(0.1).momentum(0.2).dampening(0.3).weight_decay(0.4));
  check(std::type_identity<optim::SGD>(),
        optim::SGDOptions(0.1).momentum(0.2).nesterov(true));
  check(std::type_identity<optim::RMSprop>(), optim::RMSpropOptions(0.1)
                                                  .alpha(0.2)
                                                  .eps(0.3)
                                                  .weight_decay(0.4)
                                                  .momentum(0.5)
                                                  .centered(true));
  check(std::type_identity<optim::Adagrad>(),
        optim::AdagradOptions(0.1)
            .lr_decay(0.2)
            .weight_decay(0.3)
            .initial_accumulator_value(0.4)
            .eps(0.5));
}

DIST_TEST_P(Checkpoints, RefuseAParameterThatNoUnitHasAveraged,
            ShardingTest::Worlds({2})) {
  torch::nn::Linear head(2, 1);
  torch::nn::Sequential net(Sharded(torch::nn::Linear(3, 2), Group()), head);
  net->to(Device());
  const auto save = [&] {
    (IsFull() ? SaveFullCheckpoint : SaveShardedCheckpoint)(*net, path_,
                                                            nullptr);
  };
  const auto refuses = Refuses("\"1.weight\" is in no sharded unit");
  EXPECT_THAT(save, refuses) << "each rank has drawn its own";
  for (const at::Tensor& each : head->parameters()) each.detach().fill_(1);
  EXPECT_NO_THROW(save());

  net->forward(at::ones({3}, Device())).backward();
  EXPECT_THAT(save, refuses);
  EXPECT_THAT([&] { ClipGradNorm(*net, 1); }, refuses);
  head->zero_grad();
  for (at::Tensor& each : head->parameters()) each.requires_grad_(false);
  EXPECT_GT(ClipGradNorm(*net, 1), 0);
  EXPECT_NO_THROW(save());
}

DIST_TEST_P(Checkpoints, SavedByOneRankAloneAreAnErrorAndNoHang,
            ShardingTest::Worlds({2})) {
  const Training training(Group());
  EXPECT_THAT([&] { Rank() == 0 ? Save(training) : training.Step(1); },
              Refuses("rank 0 at Save", "rank 1 at the"));
}

void TakeFixedStep(auto& layer, optim::Optimizer& optimizer) {
  optimizer.zero_grad();
  layer(at::arange(3, Float64())).sin().sum().backward();
  optimizer.step();
}

// These were saved on 2 ranks, from the layer and optimizer after
// TakeFixedStep().
DIST_TEST_P(Checkpoints, OfEachVersionStillLoad, ShardingTest::Worlds({3})) {
  for (const int version : {1, 2}) {
    const std::string sample =
        c10::str("suites/sharded_apply/version_", version, "/", GetParam());
    torch::nn::Linear layers[] = {torch::nn::Linear(3, 2),
                                  torch::nn::Linear(3, 2)};
    for (auto& layer : layers) layer->to(Device(), at::kDouble);
    SetState(*layers[0],
             {{"weight", at::arange(6).view({2, 3})}, {"bias", at::arange(2)}});
    Sharded unit(layers[1], Group());
    const auto reference = Adam(layers[0]->parameters());
    // Version 1 has no options, so the optimizer keeps its own.
    optim::Adam loaded(unit->parameters(), version == 1 ? 0.01 : 5);
    TakeFixedStep(layers[0], *reference);
    LoadCheckpoint(*unit, sample, &loaded);
    TakeFixedStep(layers[0], *reference);
    TakeFixedStep(unit, loaded);
    EXPECT_TRUE(SameState(*unit, *layers[0], kRounding)) << version;
    if (version > 1) continue;
    optim::Adam amsgrad(unit->parameters(), optim::AdamOptions().amsgrad(true));
    EXPECT_THAT([&] { LoadCheckpoint(*unit, sample, &amsgrad); },
                Refuses("need the state \"max_exp_avg_sq\""));
  }
}

}  // namespace
}  // namespace lockstep
