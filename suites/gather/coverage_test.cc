// The gather of plain values, the check of a partition, and the edge cases that
// a test can ask for.

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "lockstep/expect/internal/failure_of.h"
#include "lockstep/parallel/gather.h"
#include "lockstep/torch.h"

namespace lockstep::coverage_test {
namespace {

using internal::FailureOf;
using internal::Reports;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

struct Metrics {
  bool operator==(const Metrics&) const = default;

  std::map<std::string, double> means;
  std::set<int> seen;
  std::vector<bool> flags;
  std::pair<Shares, std::array<int, 2>> pair;
  std::optional<std::variant<int, std::string>> note;
};

Metrics MetricsOf(int rank) {
  return {{{"loss", 0.1 * rank}},
          {rank, 7},
          std::vector(rank, true),
          {Shares::kUneven, {rank, 1}},
          std::string(rank, 'x')};
}

DIST_TEST(GatherValues, GivesEveryRankAllValuesWithoutACall, World(3)) {
  const CallLog log;
  EXPECT_THAT(GatherValues(Rank()), ElementsAre(0, 1, 2));
  EXPECT_THAT(GatherValues(MetricsOf(Rank())),
              ElementsAre(MetricsOf(0), MetricsOf(1), MetricsOf(2)));
  EXPECT_EQ(GatherValues(Rank(), {2, 0}),
            (Rank() == 1 ? std::vector<int>() : std::vector{0, 2}));
  EXPECT_THAT(log.calls(), IsEmpty());
}

DIST_TEST(GatherValues, ThrowsIfTheTypesDiffer, World(2).NoGroup()) {
  EXPECT_THAT(
      [] {
        return Rank() == 0 ? GatherValues(1).size() : GatherValues(1.0F).size();
      },
      ThrowsMessage<std::logic_error>(HasSubstr("GatherValues<float>()")));
}

std::string Checking(const std::vector<std::vector<int64_t>>& by_rank,
                     int64_t n) {
  return FailureOf([&] { EXPECT_PARTITION(by_rank[Rank()], n); });
}

DIST_TEST(APartition, SaysWhatIsMissingOrDoubledAndWhere, World(3).NoGroup()) {
  EXPECT_EQ(Checking({{4, 0}, {}, {3, 1, 2}}, 5), "");
  EXPECT_THAT(
      Checking({{0, 1, 2}, {1, 2, 6}, {7, 7, -1, 10}}, 10),
      Reports("assertion: the ranks do not hold each of 10 indices exactly "
              "once: 5 are missing, and 3 are doubled, and 2 are out of range",
              "missing: 3 to 5; 8 to 9\n",
              "doubled: 1 to 2 on ranks 0-1; 7 (2 times) on rank 2\n",
              "out of range: -1 on rank 2; 10 on rank 2\n"));
  EXPECT_THAT(Checking({{}, {}, {}}, INT64_MAX),
              Reports("missing: 0 to 9223372036854775806"));
  EXPECT_THAT(Checking({{0}, {1}, {2}}, 3 + Rank() / 2),
              Reports("error: ", "rank 2 with n = 4"));
  EXPECT_THAT(Checking({{}, {}, {}}, -1), Reports("error: ", "not negative"));
}

DIST_TEST(APartition, OfRandomIndicesFailsWithAnyOneChange,
          World(3).NoGroup()) {
  std::mt19937_64 random(Seed());
  for (int trial = 0; trial < 40; ++trial) {
    const auto n = static_cast<int64_t>(1 + random() % 30);
    std::vector<std::vector<int64_t>> by_rank(WorldSize());
    for (int64_t i = 0; i < n; ++i)
      by_rank[random() % WorldSize()].push_back(i);
    for (auto& own : by_rank) std::ranges::shuffle(own, random);
    EXPECT_EQ(Checking(by_rank, n), "");
    std::vector<int64_t>& changed = by_rank[random() % WorldSize()];
    if (changed.empty() || trial % 2 == 0) {
      changed.push_back(static_cast<int64_t>(random() % n));
      EXPECT_THAT(Checking(by_rank, n), Reports(": 1 is doubled\n"));
    } else {
      changed.pop_back();
      EXPECT_THAT(Checking(by_rank, n), Reports(": 1 is missing\n"));
    }
  }
}

class EachShares : public testing::TestWithParam<Shares> {};
INSTANTIATE_TEST_SUITE_P(, EachShares, testing::ValuesIn(kAllShares),
                         testing::PrintToStringParamName());

DIST_TEST_P(EachShares, DividesAllRowsAsItSays, World(1, 2, 4).NoGroup()) {
  for (int64_t rows = WorldSize() + 1; rows < 20; ++rows) {
    const at::Tensor own = OwnRows({at::arange(rows)}, GetParam())[0];
    EXPECT_PARTITION({own.const_data_ptr<int64_t>(),
                      own.const_data_ptr<int64_t>() + own.numel()},
                     rows);
    const std::vector<int64_t> counts = GatherValues(own.numel());
    if (WorldSize() == 1) continue;
    EXPECT_EQ(counts.front() == 0, GetParam() == Shares::kFirstEmpty);
    EXPECT_EQ(counts.back() == 0, GetParam() == Shares::kLastEmpty);
    EXPECT_TRUE(GetParam() != Shares::kUneven ||
                counts.back() > counts.front());
  }
}

DIST_TEST_P(EachShares, AreGatheredWithAStridedGradientInAGroupWithoutRankZero,
            World(4)) {
  const auto group = GroupWithoutRankZero();
  ASSERT_EQ(!group, Rank() == 0);
  if (!group) return;
  const at::Tensor all = at::arange(24.0, at::device(Device())).view({8, 3});
  const at::Tensor own =
      OwnRows({all}, GetParam(), group)[0].clone().requires_grad_();
  const at::Tensor gathered =
      GatherAndConcat(Strided(own), Backprop::kGlobal, group);
  EXPECT_THAT(gathered, TensorEq(all));
  (WithStridedGradient(gathered) * all).sum().backward();
  EXPECT_THAT(own.grad(), TensorEq(3 * own.detach()));
}

TEST(Strided, KeepsTheValuesOfATensorOrAGradient) {
  for (const at::Tensor& tensor : {at::randn({5}), at::randn({2, 3, 4})}) {
    EXPECT_THAT(Strided(tensor), TensorEq(tensor));
    EXPECT_FALSE(Strided(tensor).is_non_overlapping_and_dense());
    const at::Tensor result = tensor.clone().requires_grad_() * 2;
    at::Tensor gradient;
    result.register_hook([&](const at::Tensor& given) { gradient = given; });
    WithStridedGradient(result).backward(tensor);
    EXPECT_THAT(gradient, TensorEq(tensor));
    EXPECT_FALSE(gradient.is_contiguous());
  }
}

}  // namespace
}  // namespace lockstep::coverage_test
