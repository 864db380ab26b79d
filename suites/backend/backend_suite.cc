#include "suites/backend/backend_suite.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>

#include "lockstep/harness/rank_link.h"

namespace lockstep::backend_suite {
namespace {

constexpr int kMaxRanks = 4;

struct Tried {
  Trial trial;
  Outcome expected;
  Result result;
};

// The lowest rank with the worst outcome reports it.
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
  const auto expect = [&](const Trial& trial, int ranks) {
    return subject.expect ? subject.expect(trial, ranks) : Outcome::kRight;
  };
  std::vector<Tried> all;
  for (const Trial& trial : TrialsOf(GetParam().op)) {
    const Outcome expected = expect(trial, WorldSize());
    if (expected == Outcome::kUntried) continue;
    // The checker would refuse some of these, even where one rank is alone.
    std::optional<Allow> allow;
    if (expect(trial, std::max(WorldSize(), 2)) != Outcome::kRight) {
      allow.emplace(FailureKind::kStridedTensor);
    }
    all.push_back({trial, expected, Try(trial, *backend, Device())});
  }
  Compare(all);
  if (all.empty()) GTEST_SKIP() << "All its trials are recorded as untried.";
}

}  // namespace lockstep::backend_suite
