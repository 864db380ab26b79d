#include "suites/backend/backend_suite.h"

#include <algorithm>
#include <numeric>
#include <string>

#include "lockstep/harness/internal/rank/rank_link.h"

namespace lockstep::backend_suite {
namespace {

constexpr int kMaxRanks = 4;

struct Tried {
  Trial trial;
  Outcome expected;
  Result result;
};

// Compares each trial's worst outcome over all ranks with the expected one.
// Only the lowest rank that had that outcome reports a difference.
void Compare(const std::vector<Tried>& all) {
  std::string own;
  for (const Tried& each : all) own += static_cast<char>(each.result.outcome);
  std::vector<int> ranks(WorldSize());
  std::iota(ranks.begin(), ranks.end(), 0);
  const std::vector<std::string> outcomes =
      internal::Exchange("the end of the trials", ranks, own);
  for (size_t i = 0; i < all.size(); ++i) {
    const auto& [trial, expected, result] = all[i];
    const auto worst = std::ranges::max_element(
        outcomes, {}, [&](const std::string& each) { return each.at(i); });
    if (worst - outcomes.begin() != Rank() || result.outcome == expected)
      continue;
    ADD_FAILURE() << testing::PrintToString(trial) << " is "
                  << NameOf(result.outcome) << ", and is recorded as "
                  << NameOf(expected) << ". "
                  << (result.outcome == Outcome::kRight
                          ? "If the backend has been mended, record that."
                          : result.detail);
  }
}

}  // namespace

std::vector<Case> CasesOf(const BackendUnderTest& backend) {
  std::vector<Case> cases;
  for (const Op op : AllOps()) cases.push_back({backend, op});
  return cases;
}

DIST_TEST_P(BackendSuite, Trials, GetParam().backend.world) {
  ASSERT_LE(WorldSize(), kMaxRanks) << "The results would not be exact.";
  if (GetParam().op >= Op::kSendRecv && WorldSize() == 1) {
    GTEST_SKIP() << "A send needs a second rank.";
  }
  const BackendUnderTest& subject = GetParam().backend;
  const auto backend = Checked(
      subject.connect ? subject.connect() : Group()->getDefaultBackend(),
      "under test");
  ASSERT_TRUE(backend) << "connect() has returned null.";
  // The trials test what the backend does with each layout, so the checker must
  // let all of them through.
  const Allow allow(FailureKind::kStridedTensor);
  std::vector<Tried> all;
  for (const Trial& trial : TrialsOf(GetParam().op)) {
    const Outcome expected =
        subject.expect ? subject.expect(trial, WorldSize()) : Outcome::kRight;
    if (expected == Outcome::kUntried) continue;
    const CallLabel label(testing::PrintToString(trial));
    all.push_back({trial, expected, Try(trial, *backend, Device())});
  }
  Compare(all);
  if (all.empty()) GTEST_SKIP() << "All its trials are recorded as untried.";
}

}  // namespace lockstep::backend_suite
