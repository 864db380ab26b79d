#include <chrono>
#include <vector>

#include "suites/backend/backend_suite.h"

LOCKSTEP_BACKEND_SUITE(Gloo, {.expect = lockstep::backend_suite::ExpectOfGloo});

namespace lockstep::backend_suite {
namespace {

constexpr int kRanks = 2;

std::vector<Trial> LayoutDefects() {
  std::vector<Trial> defects;
  for (const Op op : AllOps()) {
    for (const Trial& trial : TrialsOf(op)) {
      if (trial.dtype == at::kFloat && trial.reduce == c10d::ReduceOp::SUM &&
          ExpectOfGloo(trial, kRanks) == Outcome::kWrong) {
        defects.push_back(trial);
      }
    }
  }
  return defects;
}

class LayoutDefect : public testing::TestWithParam<Trial> {};
INSTANTIATE_TEST_SUITE_P(Gloo, LayoutDefect,
                         testing::ValuesIn(LayoutDefects()));

DIST_TEST_P(LayoutDefect, IsFoundByTheChecker,
            World(kRanks).FailsWith(FailureKind::kStridedTensor)) {
  Try(GetParam(), *Group()->getDefaultBackend(), Device());
}

DIST_TEST(Barrier, EndsOnlyWhenAllHaveCome, World(1, 2, 3, 4)) {
  const auto store = Store();
  const auto backend = Group()->getDefaultBackend();
  store->add("come", 1);
  backend->barrier()->wait();
  EXPECT_EQ(store->add("come", 0), WorldSize());
  store->add("come again", 1);
  backend->monitoredBarrier({.timeout = std::chrono::minutes(1)});
  EXPECT_EQ(store->add("come again", 0), WorldSize());
}

}  // namespace
}  // namespace lockstep::backend_suite
