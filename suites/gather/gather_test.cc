#include "lockstep/parallel/gather.h"

#include <array>
#include <cstdint>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "lockstep/torch.h"
#include "suites/models/worlds.h"
#include "torch/csrc/autograd/autograd.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr Backprop kModes[] = {Backprop::kGlobal, Backprop::kLocal,
                               Backprop::kNone};

// Any rank can compute any rank's input, which is 0, 1, 2, ... plus the rank.
at::Tensor InputOf(int rank, int64_t rows = 4) {
  return at::arange(rows * 8, at::TensorOptions(Device()).dtype(at::kFloat))
             .view({rows, 8}) +
         rank;
}

// Returns a loss that weights each rank, each gathered tensor and each element
// differently.
at::Tensor LossOf(int rank, const std::vector<at::Tensor>& gathered) {
  at::Tensor loss = at::zeros({}, gathered[0].options());
  for (int i = 0; i < std::ssize(gathered); ++i) {
    loss = loss + (gathered[i].square() * (rank + 1) * (i + 2)).sum();
  }
  return loss;
}

// The gradient that one process finds for the input of `rank`, from the losses
// of `loss_ranks`.
at::Tensor ReferenceGradient(const std::vector<at::Tensor>& inputs, int rank,
                             const std::vector<int>& loss_ranks) {
  std::vector<at::Tensor> leaves;
  leaves.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    leaves.push_back(input.detach().clone().requires_grad_());
  }
  for (const int loss_rank : loss_ranks) LossOf(loss_rank, leaves).backward();
  return leaves[rank].grad();
}

// Gathers this rank's element of `inputs` in every mode, and compares the
// values and gradients with those of one process.
void ExpectSameAsOneProcess(
    const std::vector<at::Tensor>& inputs,
    const c10::intrusive_ptr<c10d::ProcessGroup>& group = Group()) {
  const int rank = group->getRank();
  const bool differentiable = inputs[rank].is_floating_point();
  std::vector<int> all_ranks(inputs.size());
  std::iota(all_ranks.begin(), all_ranks.end(), 0);

  for (const Backprop mode : kModes) {
    SCOPED_TRACE(testing::Message() << "mode " << static_cast<int>(mode));
    const at::Tensor input =
        inputs[rank].detach().requires_grad_(differentiable);
    const at::Tensor before = input.detach().clone();

    const std::vector<at::Tensor> gathered = GatherTensor(input, mode, group);
    ASSERT_EQ(gathered.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_THAT(gathered[i], TensorEq(inputs[i])) << "from rank " << i;
      EXPECT_TRUE(gathered[i].is_contiguous());
    }
    if (differentiable && mode != Backprop::kNone) {
      LossOf(rank, gathered).backward();
      EXPECT_THAT(
          input.grad(),
          TensorNear(ReferenceGradient(
              inputs, rank,
              mode == Backprop::kGlobal ? all_ranks : std::vector{rank})));
    }
    EXPECT_THAT(input, TensorEq(before));
  }
}

template <typename Make>
std::vector<at::Tensor> ForEachRank(Make make, int count = WorldSize()) {
  std::vector<at::Tensor> inputs(count);
  for (int rank = 0; rank < count; ++rank) inputs[rank] = make(rank);
  return inputs;
}

DIST_TEST(Gather, ReturnsAllInputsInRankOrder, Everywhere(1, 2, 3, 4)) {
  const std::vector<at::Tensor> gathered =
      GatherTensor(InputOf(Rank()), Backprop::kNone, Group());

  ASSERT_EQ(std::ssize(gathered), WorldSize());
  for (int rank = 0; rank < WorldSize(); ++rank) {
    EXPECT_THAT(gathered[rank], TensorEq(InputOf(rank)));
    EXPECT_EQ(gathered[rank].device(), Device());
  }
}

DIST_TEST(Gather, ConcatenatesInRankOrder, Everywhere(1, 3)) {
  const auto input_of = [](int rank) { return InputOf(rank, rank + 1); };
  for (const Backprop mode : kModes) {
    EXPECT_THAT(GatherAndConcat(input_of(Rank()), mode, Group()),
                TensorEq(at::cat(ForEachRank(input_of))));
  }
}

class GatherGraph : public testing::TestWithParam<Backprop> {};

DIST_TEST_P(GatherGraph, HasGradFnWhereTheModeSays, Everywhere(1, 2)) {
  const std::vector<at::Tensor> gathered =
      GatherTensor(InputOf(Rank()).requires_grad_(), GetParam(), Group());

  for (int rank = 0; rank < WorldSize(); ++rank) {
    const bool expected = GetParam() == Backprop::kGlobal ||
                          (GetParam() == Backprop::kLocal && rank == Rank());
    EXPECT_EQ(static_cast<bool>(gathered[rank].grad_fn()), expected) << rank;
    EXPECT_EQ(gathered[rank].requires_grad(), expected) << rank;
  }
}

DIST_TEST_P(GatherGraph, BuildsNoneWithoutGradMode, Everywhere(2)) {
  const at::Tensor input = InputOf(Rank()).requires_grad_();
  const at::NoGradGuard no_grad;
  for (const at::Tensor& output : GatherTensor(input, GetParam(), Group())) {
    EXPECT_FALSE(output.requires_grad());
  }
}

DIST_TEST_P(GatherGraph, OutputsCanBeChangedInPlace, Everywhere(2)) {
  const at::Tensor input = InputOf(Rank(), Rank() + 1).requires_grad_();
  for (const at::Tensor& output : GatherTensor(input, GetParam(), Group())) {
    output.zero_();
  }
  EXPECT_THAT(input, TensorEq(InputOf(Rank(), Rank() + 1)));
}

std::string ModeName(const testing::TestParamInfo<Backprop>& mode) {
  return std::array{"Global", "Local", "None"}.at(mode.index);
}

INSTANTIATE_TEST_SUITE_P(Modes, GatherGraph, testing::ValuesIn(kModes),
                         ModeName);

DIST_TEST(GatherBackward, AgreesWithOneProcess, Everywhere(1, 2, 3, 4)) {
  ExpectSameAsOneProcess(ForEachRank([](int rank) { return InputOf(rank); }));
}

DIST_TEST(GatherBackward, SumsAllLossesOrKeepsItsOwn, Everywhere(3)) {
  // Rank r weighs every element with r + 1, so the weights add up to 6.
  for (const auto& [mode, expected] :
       {std::pair(Backprop::kGlobal, 6.0), {Backprop::kLocal, Rank() + 1.0}}) {
    const at::Tensor input = InputOf(Rank()).requires_grad_();
    (GatherAndConcat(input, mode, Group()).sum() * (Rank() + 1)).backward();
    EXPECT_THAT(input.grad(), TensorEq(at::full_like(input, expected)));
  }
}

DIST_TEST(GatherBackward, ReachesARankThroughAnothersLoss, Everywhere(2)) {
  const at::Tensor input = InputOf(Rank()).requires_grad_();
  GatherTensor(input, Backprop::kGlobal, Group())[0].sum().backward();
  EXPECT_THAT(input.grad(),
              TensorEq(at::full_like(input, Rank() == 0 ? 2 : 0)));
}

DIST_TEST(GatherBackward, TakesStridedGradients, Everywhere(2)) {
  // Rank 0's is channels-last, and rank 1's is transposed.
  const auto gradient_of = [](int rank) {
    const at::Tensor values = InputOf(rank, 6).view({2, 2, 3, 4});
    return rank == 0 ? values.contiguous(at::MemoryFormat::ChannelsLast)
                     : values.transpose(0, 1);
  };
  const at::Tensor input = at::zeros({2, 2, 3, 4}, Device()).requires_grad_();

  torch::autograd::backward(GatherTensor(input, Backprop::kGlobal, Group()),
                            {gradient_of(Rank()), gradient_of(Rank())});

  EXPECT_THAT(input.grad(), TensorEq(gradient_of(0) + gradient_of(1)));
}

DIST_TEST(GatherBackward, CanBeDifferentiatedAgain, Everywhere(2)) {
  const at::Tensor input = InputOf(Rank()).requires_grad_();
  const at::Tensor loss =
      GatherAndConcat(input, Backprop::kGlobal, Group()).pow(3).sum();

  const at::Tensor gradient = torch::autograd::grad(
      {loss}, {input}, {}, /*retain_graph=*/true, /*create_graph=*/true)[0];
  gradient.sum().backward();

  // The two losses are 2 x^3 together.
  EXPECT_THAT(gradient, TensorNear(6 * input.square()));
  EXPECT_THAT(input.grad(), TensorNear(12 * input));
}

DIST_TEST(GatherBackward, SumsComplexGradients, Everywhere(2)) {
  const auto value_of = [](int rank) {
    return at::complex(InputOf(rank), InputOf(rank + 1));
  };
  const at::Tensor input = value_of(Rank()).requires_grad_();
  const at::Tensor all =
      GatherAndConcat(input.conj(), Backprop::kGlobal, Group());
  EXPECT_THAT(all, TensorEq(at::cat(ForEachRank(value_of)).conj()));

  at::imag(all).sum().backward();
  EXPECT_THAT(input.grad(),
              TensorEq(at::full_like(input, c10::complex<double>(0, -2))));
}

DIST_TEST(GatherInputs, MayBeStrided, Everywhere(2, 3)) {
  ExpectSameAsOneProcess(ForEachRank([](int rank) {
    if (rank == 0) return InputOf(rank, 8).t().narrow(0, 1, 4);
    if (rank == 1) return InputOf(rank, 8).slice(0, 0, 8, /*step=*/2);
    return InputOf(rank, 1).expand({4, 8});
  }));
}

DIST_TEST(GatherInputs, LeaveTheNeighboursOfAViewAlone, Everywhere(2)) {
  const at::Tensor whole = InputOf(Rank());
  GatherTensor(whole.select(1, 3), Backprop::kNone, Group());
  EXPECT_THAT(whole, TensorEq(InputOf(Rank())));
}

DIST_TEST(GatherInputs, MayHaveAnyDtype, Everywhere(2)) {
  for (const at::ScalarType dtype :
       {at::kDouble, at::kBFloat16, at::kHalf, at::kLong, at::kInt, at::kShort,
        at::kByte, at::kBool}) {
    SCOPED_TRACE(dtype);
    ExpectSameAsOneProcess(
        ForEachRank([&](int rank) { return InputOf(rank, 2).to(dtype); }));
  }
}

DIST_TEST(GatherInputs, MayDifferInRowsAndHaveNone, Everywhere(3)) {
  for (const std::vector<int64_t>& rows : std::vector<std::vector<int64_t>>{
           {3, 1, 5}, {0, 2, 1}, {2, 0, 0}, {0, 0, 0}}) {
    SCOPED_TRACE(testing::PrintToString(rows));
    ExpectSameAsOneProcess(
        ForEachRank([&](int rank) { return InputOf(rank, rows[rank]); }));
  }
}

DIST_TEST(GatherInputs, MayBeScalars, Everywhere(3)) {
  const auto scalar_of = [](int rank) { return InputOf(rank)[0][1]; };
  ExpectSameAsOneProcess(ForEachRank(scalar_of));
  EXPECT_THAT(GatherAndConcat(scalar_of(Rank()), Backprop::kNone, Group()),
              TensorEq(at::tensor({1.0F, 2.0F, 3.0F})));
}

DIST_TEST(GatherInputs, MayHaveAnyShapeAndLayout, Everywhere(3).SameSeed()) {
  std::mt19937_64 random(Seed());  // So all ranks draw the same.
  const auto below = [&](int64_t bound) {
    return static_cast<int64_t>(random() % bound);
  };
  for (int trial = 0; trial < 25; ++trial) {
    std::vector<int64_t> shape(1 + below(4));
    for (int64_t& size : shape) size = below(4);
    SCOPED_TRACE(testing::Message() << "trial " << trial);
    ExpectSameAsOneProcess(ForEachRank([&](int /*rank*/) {
      shape[0] = below(4);
      const int64_t dim = below(std::ssize(shape));
      const at::Tensor values = at::randn(shape, at::kDouble).to(Device());
      return values.transpose(0, dim).contiguous().transpose(0, dim);
    }));
  }
}

DIST_TEST(GatherGroups, WorkWithoutRankZero, Everywhere(4)) {
  const std::vector<int> members = {1, 3};
  const auto group = NewGroup(members);
  if (Rank() % 2 == 0) {
    EXPECT_THAT([&] { GatherTensor(InputOf(0), Backprop::kNone, group); },
                ThrowsMessage<c10::Error>(HasSubstr("the group is null")));
    return;
  }
  ExpectSameAsOneProcess(
      ForEachRank([&](int i) { return InputOf(members[i], i + 1); }, 2), group);
}

DIST_TEST(GatherMistakes, AreNamedOnEveryRank, Everywhere(2)) {
  const auto expect_error = [](const at::Tensor& input, Backprop mode,
                               const std::string& words) {
    EXPECT_THAT([&] { GatherTensor(input, mode, Group()); },
                ThrowsMessage<c10::Error>(HasSubstr(words)));
  };
  const bool odd = Rank() == 1;
  const at::Tensor input = InputOf(Rank());

  expect_error(odd ? input.to(at::kInt) : input, Backprop::kNone,
               "rank 0 gave float32[4, 8] and rank 1 gave int32[4, 8]");
  expect_error(odd ? input.t() : input, Backprop::kNone,
               "rank 1 gave float32[8, 4]");
  expect_error(odd ? input.view({32}) : input, Backprop::kNone,
               "rank 1 gave float32[32]");
  expect_error(input, odd ? Backprop::kLocal : Backprop::kGlobal,
               "different kinds of Backprop");
  expect_error(input.clone().requires_grad_(odd), Backprop::kGlobal,
               "required on rank 1 but not on rank 0");
  expect_error(odd ? at::zeros(std::vector<int64_t>(33, 1), Device()) : input,
               Backprop::kNone, "the limit is 32");
  expect_error(at::Tensor(), Backprop::kNone, "must be defined and dense");

  EXPECT_THAT(GatherAndConcat(input, Backprop::kNone, Group()),
              TensorEq(at::cat({InputOf(0), InputOf(1)})));
}

}  // namespace
}  // namespace lockstep
