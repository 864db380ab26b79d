#include "lockstep/expect/replicated.h"

#include <bit>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_set>
#include <vector>

#include "lockstep/expect/internal/failure_of.h"
#include "lockstep/parallel/sharded.h"
#include "lockstep/torch.h"
#include "torch/nn/modules/batchnorm.h"
#include "torch/nn/modules/container/sequential.h"
#include "torch/nn/modules/linear.h"

namespace lockstep {
namespace {

namespace nn = torch::nn;
using internal::FailureOf;
using internal::Reports;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

template <typename T>
std::string DriftOf(const T& value, const Among& among = {}) {
  return FailureOf([&] { EXPECT_REPLICATED(value, among); });
}

// With no group at all, a check cannot use it.
class Replicated : public testing::Test {};
DIST_SUITE(Replicated, World(3).NoGroup().SameSeed());

TEST_F(Replicated, PassesEqualValuesWhateverTheirLayout) {
  const at::Tensor tensor = at::arange(6.0).view({2, 3}).log().sqrt();
  EXPECT_REPLICATED(Rank() == 1 ? tensor.t().contiguous().t() : tensor);
  EXPECT_REPLICATED(Rank() == 1 ? tensor.to_sparse() : tensor);
  EXPECT_REPLICATED((std::vector{tensor, at::Tensor()}));
  EXPECT_REPLICATED(std::pair(1, at::Tensor()));
  EXPECT_REPLICATED(std::vector<int>());
  EXPECT_REPLICATED(std::vector<std::string>());
  EXPECT_REPLICATED(std::optional<int>());
  EXPECT_REPLICATED(at::empty({0, 2}));
  EXPECT_REPLICATED(std::tuple(1, "two", std::optional(3.0), absl::Seconds(4),
                               Backend::kNccl, SharedDir()));
  std::unordered_set<int> numbers;
  for (int i = 0; i < 50; ++i) numbers.insert((i + 7 * Rank()) % 50);
  ASSERT_REPLICATED(numbers);
}

TEST_F(Replicated, NamesTheRanksAndTheElement) {
  const at::Tensor weight = at::arange(6.0).view({2, 3});
  if (Rank() == 1) weight[1][0] = std::nextafter(3.0F, 4.0F);
  if (Rank() == 1) weight[1][2] = 5.5;
  EXPECT_EQ(
      FailureOf([&] { EXPECT_REPLICATED(weight) << "step 7"; }),
      "[lockstep] replica-drift: weight differs between ranks 0,2 and rank 1\n"
      "2 of the 6 elements of float32[2, 3] differ, by at most 0.5. The "
      "largest difference is at [1, 2]:\n"
      "  ranks 0,2: 5\n  rank 1: 5.5\n\nstep 7\n");
  EXPECT_THAT(DriftOf(at::full({}, Rank(), at::kBFloat16)),
              Reports("differs on each of ranks 0-2", "rank 2: 2"));
}

TEST_F(Replicated, ComparesBitsShapesAndDtypes) {
  EXPECT_THAT(DriftOf(at::full({1}, Rank() == 0 ? -0.0 : 0.0)),
              Reports("between ranks 1-2 and rank 0", "rank 0: -0"));
  EXPECT_THAT(
      DriftOf(
          at::full({1}, 0x7fc00000 + Rank() / 2, at::kInt).view(at::kFloat)),
      Reports("rank 2: nan, the bytes 0100c07f"));
  EXPECT_THAT(DriftOf(at::zeros({Rank() == 2 ? 1 : 2, Rank() == 2 ? 2 : 1})),
              Reports("rank 2: float32[1, 2]"));
  EXPECT_THAT(DriftOf(at::zeros({2}, Rank() == 2 ? at::kInt : at::kFloat)),
              Reports("rank 2: int32[2]"));
  EXPECT_THAT(DriftOf(Rank() == 2 ? at::Tensor() : at::zeros({2})),
              Reports("rank 2: an undefined tensor"));
}

struct Progress {
  int epoch;
  std::map<std::string, double> metrics;
};

TEST_F(Replicated, SeesInPlainValuesWhatPrintingWouldHide) {
  const bool odd = Rank() == 1;
  EXPECT_THAT(DriftOf(odd ? 0.1 + 0.2 : 0.3),
              Reports("rank 1: 0.30000000000000004"));
  EXPECT_THAT(DriftOf(std::bit_cast<float>(0x7fc00000 + Rank() % 2)),
              Reports("rank 1: nan, the bytes"));
  std::vector<double> numbers(1000);
  numbers[999] = Rank() % 2;
  EXPECT_THAT(DriftOf(numbers), Reports("is at [999]"));
  EXPECT_THAT(DriftOf(std::vector<std::string>{"a", odd ? "b\n\tc" : "b"}),
              Reports("value[1] differs", "\"b\\n\\tc\""));
  EXPECT_THAT(DriftOf(std::vector<bool>(odd ? 1 : 2)),
              Reports("value.size() differs"));
  EXPECT_THAT(DriftOf(std::string(900, 'a') + (odd ? "b" : "c") +
                      std::string(900, 'a')),
              Reports("part after 901"));
  EXPECT_THAT(DriftOf(Progress{1, {{"loss", odd ? 2 : 3}}}),
              Reports("value<1>[\"loss\"] differs"));
  EXPECT_THAT(DriftOf(odd ? std::optional<int>() : 0),
              Reports("rank 1: nothing"));
}

TEST_F(Replicated, LooksBehindReferencesAndNuls) {
  const int rank = Rank();
  EXPECT_THAT(DriftOf(std::cref(rank)), Reports("rank 2: 2"));
  const char id[] = {'a', '\0', static_cast<char>('0' + rank)};
  EXPECT_THAT(DriftOf(id), Reports("rank 2: \"a\\0002\""));
}

TEST_F(Replicated, RefusesToPassWithoutLooking) {
  const nn::Linear layer(2, 2);
  const std::vector<at::Tensor> gradients = {layer->weight.grad(),
                                             layer->bias.grad()};
  EXPECT_THAT(
      (std::vector{
          DriftOf(at::Tensor()), DriftOf(gradients),
          DriftOf(std::pair(3, gradients)),
          DriftOf(std::tuple(3, gradients[0], gradients[1])),
          DriftOf(std::map<std::string, at::Tensor>{{"a", {}}}),
          DriftOf(std::vector<at::Tensor>()),
          DriftOf(std::optional<at::Tensor>()), DriftOf(layer->named_buffers()),
          DriftOf(nn::Linear(nullptr)), DriftOf(std::shared_ptr<nn::Module>()),
          DriftOf(nn::Sequential())}),
      testing::Each(Reports("error: value has nothing to compare")));
  EXPECT_THAT([] { DriftOf(Rank(), c10::intrusive_ptr<c10d::ProcessGroup>()); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("null group")));
}

TEST_F(Replicated, NamesTheTensorOfAModuleThatDiffersMost) {
  nn::Sequential model(nn::Linear(2, 2), nn::BatchNorm1d(2));
  EXPECT_REPLICATED(model);
  if (Rank() == 2) model->buffers()[0][1] += 0.5;
  EXPECT_REPLICATED(model->parameters());
  if (Rank() == 2) model->parameters()[1].detach()[0] += 1;
  EXPECT_THAT(FailureOf([&] { EXPECT_REPLICATED(model); }),
              Reports("model.0.bias differs between ranks 0-1 and rank 2",
                      "2 of its 7 parts differ, also model.1.running_mean"));
  if (Rank() == 1) model->parameters()[0].detach()[0][0] += 1e-6;
  EXPECT_THAT(DriftOf(model->named_parameters()),
              Reports("value[\"0.bias\"] differs"));
  nn::Linear layer(nn::LinearOptions(2, 2).bias(Rank() != 0));
  layer->weight.detach().zero_();
  EXPECT_THAT(DriftOf(*layer),
              Reports("value.bias differs", "rank 0: nothing"));
}

TEST_F(Replicated, TakesSomeRanks) {
  EXPECT_REPLICATED(Rank() % 2, {2, 0});
  if (Rank() != 0) {
    EXPECT_THAT(DriftOf(Rank(), {1, 2}), Reports("between rank 1 and rank 2"));
  }
  EXPECT_THAT([] { DriftOf(0, {0, 3}); }, ThrowsMessage<std::invalid_argument>(
                                              HasSubstr("ranks from 0 to 2")));
}

TEST_F(Replicated, TellsRanksThatAreAtOtherCalls) {
  EXPECT_THAT(
      [] { Rank() == 0 ? Sync() : static_cast<void>(DriftOf(0)); },
      ThrowsMessage<std::logic_error>(HasSubstr("rank 0 called Sync()")));
  EXPECT_THAT(
      Rank() == 0 ? FailureOf([] { EXPECT_REPLICATED(1 + 1); }) : DriftOf(3),
      Reports("at different checks", "rank 0: 1 + 1"));
}

TEST_F(Replicated, HasAnOppositeThatNoTwoRanksPass) {
  EXPECT_DISTINCT(RankValues({3}));
  EXPECT_DISTINCT(Rank() % 2, {0, 1});
  EXPECT_THAT(FailureOf([] { EXPECT_DISTINCT(Rank() % 2); }),
              Reports("assertion: Rank() % 2 must differ between ranks, and is "
                      "the same on ranks 0,2\n"));
  EXPECT_THAT(FailureOf([] {
                EXPECT_DISTINCT(at::dropout(at::ones({64}), 0.5, true));
              }),
              Reports("ranks 0-2", "seed"));
}

DIST_TEST(InGroups, ACheckIsAmongTheirRanks,
          World(4).Backends(Backend::kGloo, Backend::kGlooOneGpu)) {
  const auto odd = NewGroup({1, 3});
  const at::Tensor value = at::full({2}, Rank() == 3 ? 1 : Rank(), Device());
  EXPECT_REPLICATED(value, odd);
  EXPECT_THAT(DriftOf(value, Group()),
              Reports("between ranks 1,3 and ranks 0,2"));
  EXPECT_EQ(DriftOf(Rank(), odd).empty(), !odd);
}

DIST_TEST(InGroups, ShardsCountOnlyOnceTheyAreSummoned, World(2)) {
  Sharded unit(nn::Linear(2, 2), Group());
  unit->module().register_buffer("mask", at::ones({1}));
  EXPECT_THAT(DriftOf(unit), Reports("error: value has nothing to compare",
                                     "value.weight, which is cut into shards"));
  EXPECT_REPLICATED(unit->named_buffers());
  const SummonFullParams summon(*unit);
  EXPECT_REPLICATED(unit);
  unit->module().bias.detach().add_(Rank());
  EXPECT_THAT(DriftOf(unit), Reports("value.bias differs"));
}

DIST_TEST(AmongOtherRanks, ACheckThatNoneOfThemMakesIsAnError,
          World(3).NoGroup().FailsWith(FailureKind::kError,
                                       {"nothing to compare", "ranks 1-2"})) {
  if (Rank() == 0) {
    EXPECT_REPLICATED(1, {1, 2});
  }
}

DIST_TEST(AmongOtherRanks, OneCheckThatTheyMakeDoesNotStandForTwo,
          World(3).NoGroup().FailsWith(FailureKind::kError,
                                       {"nothing to compare", "ranks 1-2"})) {
  EXPECT_REPLICATED(1, {1, 2});
  if (Rank() == 0) {
    EXPECT_REPLICATED(2, {1, 2});
  }
}

TEST(OutsideARank, ACheckThrows) {
  EXPECT_THAT([] { DriftOf(1); },
              ThrowsMessage<std::logic_error>(
                  HasSubstr("EXPECT_REPLICATED() was called outside")));
}

}  // namespace
}  // namespace lockstep
