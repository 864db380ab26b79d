// The tests that the benchmark times. Some fail on purpose.

#include <stdexcept>
#include <vector>

#include "lockstep/launch/launcher.h"
#include "lockstep/torch.h"

namespace {

using lockstep::Rank;
using lockstep::World;

void SumOverRanks() {
  std::vector<at::Tensor> values = {at::ones({4})};
  lockstep::Group()->allreduce(values)->wait();
  EXPECT_THAT(values[0],
              lockstep::TensorNear(at::full({4}, 1.0 * lockstep::WorldSize())));
}

// Many cases, so that the benchmark can select as many as it needs.
class Passing : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, Passing, testing::Range(0, 101));

DIST_TEST_P(Passing, On2, World(2)) { SumOverRanks(); }
DIST_TEST_P(Passing, On8, World(8)) { SumOverRanks(); }
DIST_TEST_P(Passing, Spawned, World(2).Spawn()) { SumOverRanks(); }

DIST_TEST_P(Passing, SmallCalls, World(2)) {
  std::vector<at::Tensor> values = {at::zeros({4})};
  for (int i = 0; i < 2000; ++i) lockstep::Group()->allreduce(values)->wait();
}

DIST_TEST_P(Passing, LargeCalls, World(2)) {
  std::vector<at::Tensor> values = {at::zeros({16 << 20})};
  for (int i = 0; i < 5; ++i) lockstep::Group()->allreduce(values)->wait();
}

void LaunchTwo(lockstep::StartMethod start) {
  const auto sum = [](const lockstep::Worker& worker, const at::Tensor& rows) {
    std::vector<at::Tensor> values = {rows[worker.rank()].clone()};
    worker.group()->allreduce(values)->wait();
    return values[0].sum().item<int>();
  };
  EXPECT_THAT(lockstep::Launcher({.ranks = 2, .start = start})
                  .Run(sum, at::ones({2, 4})),
              testing::ElementsAre(8, 8));
}

// Plain tests, so that one process makes all launches and keeps its server.
class Launching : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, Launching, testing::Range(0, 101));

TEST_P(Launching, Fork) { LaunchTwo(lockstep::StartMethod::kFork); }
TEST_P(Launching, ForkServer) { LaunchTwo(lockstep::StartMethod::kForkServer); }
TEST_P(Launching, Spawn) { LaunchTwo(lockstep::StartMethod::kSpawn); }

// In each, rank 0 waits for a rank 1 that never comes.
class Failing : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, Failing, testing::Range(0, 6));

DIST_TEST_P(Failing, Assertion, World(2)) {
  ASSERT_EQ(Rank(), 0);
  SumOverRanks();
}

DIST_TEST_P(Failing, Exception, World(2)) {
  if (Rank() == 1) throw std::runtime_error("on purpose");
  SumOverRanks();
}

DIST_TEST_P(Failing, Mismatch, World(2)) {
  if (Rank() == 1) lockstep::Group()->barrier()->wait();
  SumOverRanks();
}

DIST_TEST_P(Failing, Deadlock, World(2)) {
  if (Rank() == 0) SumOverRanks();
}

DIST_TEST_P(Failing, Crash, World(2)) {
  // Inside LibTorch, whose symbols are the slowest to look up.
  if (Rank() == 1)
    at::from_blob(reinterpret_cast<void*>(64), {4})
        .add(1);  // NOLINT(performance-no-int-to-ptr)
  SumOverRanks();
}

}  // namespace
