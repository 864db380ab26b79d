#include "lockstep/launch/snapshot.h"

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "ATen/CPUGeneratorImpl.h"
#include "suites/models/models.h"

namespace lockstep {
namespace {

using ::testing::Each;

// at::manual_seed() would initialise CUDA, after which nothing can fork.
void SeedCpu(uint64_t seed) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(seed);
}

uint64_t InitialSeed() {
  return at::detail::getDefaultCPUGenerator().current_seed();
}

int verbosity = 0;
int captures = 0;
int restores = 0;

void RegisterVerbosity() {
  RegisterState(
      "verbosity",
      [] {
        ++captures;
        return verbosity;
      },
      [](int value) {
        ++restores;
        verbosity = value;
      });
}

auto Settings() {
  const at::Context& context = at::globalContext();
  return std::tuple(context.deterministicAlgorithms(),
                    context.deterministicAlgorithmsWarnOnly(),
                    context.userEnabledCuDNN(), context.benchmarkCuDNN(),
                    context.deterministicCuDNN(), at::empty(0).scalar_type(),
                    context.float32MatmulPrecision(), context.allowTF32CuDNN(),
                    c10::GradMode::is_enabled(), verbosity);
}

// Takes each of Settings() off its default.
void ChangeSettings() {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(true, /*warn_only=*/true);
  context.setUserEnabledCuDNN(false);
  context.setBenchmarkCuDNN(true);
  context.setDeterministicCuDNN(true);
  c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
  context.setFloat32MatmulPrecision("medium");
  context.setAllowTF32CuDNN(false);
  c10::GradMode::set_enabled(false);
  verbosity = 3;
}

DIST_TEST(Restore, BringsBackDeterminismBenchmarkingAndTheSeed, Parent()) {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  context.setBenchmarkCuDNN(false);
  SeedCpu(123);
  const Snapshot snapshot = Snapshot::Capture();
  const at::Tensor next = at::rand(5);

  for (int round = 0; round < 2; ++round) {
    context.setDeterministicAlgorithms(false, /*warn_only=*/false);
    context.setBenchmarkCuDNN(true);
    SeedCpu(321);
    snapshot.Restore();
    EXPECT_TRUE(context.deterministicAlgorithms());
    EXPECT_FALSE(context.benchmarkCuDNN());
    EXPECT_EQ(InitialSeed(), 123);
    EXPECT_THAT(at::rand(5), TensorEq(next));
  }
}

DIST_TEST(Restore, BringsBackAllSettingsInBothDirections, Parent()) {
  RegisterVerbosity();
  const auto defaults = Settings();
  const Snapshot before = Snapshot::Capture();
  ChangeSettings();
  const auto changed = Settings();
  const Snapshot after = Snapshot::Capture();

  before.Restore();
  EXPECT_EQ(Settings(), defaults);
  after.Restore();
  EXPECT_EQ(Settings(), changed);
}

DIST_TEST(Restore, BringsBackPrecisionsThatWereSetTheNewerWay, Parent()) {
  using enum at::Float32Backend;
  using enum at::Float32Op;
  using enum at::Float32Precision;
  at::Context& context = at::globalContext();
  const auto defaults = Settings();
  const Snapshot before = Snapshot::Capture();
  context.setFloat32Precision(CUDA, MATMUL, TF32);
  context.setFloat32Precision(CUDA, CONV, IEEE);
  const Snapshot after = Snapshot::Capture();

  before.Restore();
  EXPECT_EQ(Settings(), defaults);
  after.Restore();
  EXPECT_EQ(context.float32Precision(CUDA, MATMUL), TF32);
  EXPECT_EQ(context.float32Precision(CUDA, CONV), IEEE);
}

at::Tensor& Table() {
  static auto* const table = new at::Tensor;
  return *table;
}

DIST_TEST(Restore, CopiesRegisteredTensorsAndLeavesOutWhatIsUnregistered,
          Parent()) {
  RegisterState(
      "table", [] { return Table(); },
      [](const at::Tensor& value) { Table() = value; });
  RegisterVerbosity();
  UnregisterState("verbosity");
  Table() = at::arange(3);
  const Snapshot snapshot = Snapshot::Capture();
  for (int round = 0; round < 2; ++round) {
    Table() += 1;
    snapshot.Restore();
    EXPECT_THAT(Table(), TensorEq(at::arange(3)));
  }
  EXPECT_EQ(captures + restores, 0);
}

class InAWorker : public EachStartMethod {};
LOCKSTEP_LAUNCHING_SUITE(InAWorker);

TEST_P(InAWorker, TheNumbersAreThoseThatTheParentWouldDrawNext) {
  // Rebuilding the model in a worker draws random numbers, which must not
  // advance the restored generator.
  const Portable<Regression> model = NewModel();
  SeedCpu(123);
  for (int launch = 0; launch < 2; ++launch) {
    at::randn(3);  // Leaves half of a pair of normal numbers in the generator.
    const std::vector<at::Tensor> drawn = On(2).Run(
        [](const Worker&, const Portable<Regression>&) {
          EXPECT_EQ(InitialSeed(), 123);
          return at::randn(5);
        },
        model);
    EXPECT_THAT(drawn, Each(TensorEq(at::randn(5))));
  }
}

TEST_P(InAWorker, TheSettingsAreTheParentsOfTheMoment) {
  const auto settings = [](const Worker&) { return Settings(); };
  EXPECT_THAT(On(1).Run(settings), Each(Settings()));
  RegisterVerbosity();
  ChangeSettings();
  EXPECT_THAT(On(2).Run(settings), Each(Settings()));
}

TEST_P(InAWorker, RegisteredStateGoesOnToItsOwnWorkers) {
  RegisterVerbosity();
  verbosity = 1;
  const auto nested = [](const Worker&) {
    ++verbosity;
    return Launcher({}).Run([](const Worker&) { return verbosity; })[0];
  };
  EXPECT_THAT(On(1).Run(nested), Each(2));
}

void ExpectSnapshots(StartMethod method, int count) {
  RegisterVerbosity();
  verbosity = 7;
  const auto seen =
      Launcher({.ranks = 2, .start = method}).Run([](const Worker&) {
        return std::pair(verbosity, restores);
      });
  EXPECT_THAT(seen, Each(std::pair(7, count)));
  EXPECT_EQ(captures, count);
}

TEST_P(InAWorker, ASnapshotIsSentUnlessItIsAFork) {
  ExpectSnapshots(GetParam(), GetParam() == StartMethod::kFork ? 0 : 1);
}

DIST_TEST(InAStandaloneRun, AForkIsSentNoSnapshot,
          Parent(StartMethod::kFork).RunIf(Standalone())) {
  ExpectSnapshots(StartMethod::kFork, 0);
}

DIST_TEST(OnAGpu, ItsGeneratorIsRestoredAndSent, Parent().RunIf(MinGpus(1))) {
  const auto draw = [](const Worker&) {
    return at::rand({5}, at::kCUDA).cpu();
  };
  at::manual_seed(123);
  at::rand({3}, at::kCUDA);
  const Snapshot snapshot = Snapshot::Capture();
  const at::Tensor next = at::rand({5}, at::kCUDA).cpu();
  snapshot.Restore();
  EXPECT_THAT(Launcher({}).Run(draw), Each(TensorEq(next)));
  EXPECT_THAT(Launcher({.start = StartMethod::kForkServer}).Run(draw),
              Each(TensorEq(next)));
}

}  // namespace
}  // namespace lockstep
