// What the output parity check passes, what it reports, and what it refuses.

#include <cmath>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_format.h"
#include "c10/core/InferenceMode.h"
#include "lockstep/expect/internal/failure_of.h"
#include "suites/parity/schemes.h"
#include "torch/nn/modules/batchnorm.h"
#include "torch/nn/modules/container/sequential.h"
#include "torch/nn/modules/dropout.h"

namespace lockstep::output_test {
namespace {

using internal::FailureOf;
using internal::Reports;
using ::testing::Not;

at::Tensor OwnSlice(const at::Tensor& whole, int64_t dim) {
  return whole.tensor_split(WorldSize(), dim)[Rank()];
}

// The input, the weight and the bias of a layer, at the scale of LibTorch's
// own.
Batch LayerInputs(at::ScalarType dtype, int64_t rows = 64, int64_t in = 256,
                  int64_t out = 64) {
  const double scale = 1 / std::sqrt(static_cast<double>(in));
  Batch inputs = {at::randn({rows, in}),
                  at::empty({out, in}).uniform_(-scale, scale),
                  at::empty({out}).uniform_(-scale, scale)};
  for (at::Tensor& each : inputs) each = each.to(Device(), dtype);
  return inputs;
}

at::Tensor Linear(const Batch& in) { return at::linear(in[0], in[1], in[2]); }

at::Tensor PartialSum(const Batch& in) {
  return at::linear(OwnSlice(in[0], 1), OwnSlice(in[1], 1));
}
at::Tensor RowParallel(const Batch& in) {
  return SumOverRanks(PartialSum(in)) + in[2];
}
at::Tensor BiasOnEveryRank(const Batch& in) {
  return SumOverRanks(PartialSum(in) + in[2]);
}
at::Tensor ColumnParallel(const Batch& in) {
  return at::linear(in[0], OwnSlice(in[1], 0), OwnSlice(in[2], 0));
}

template <typename Reference = decltype(&Linear)>
std::string Checking(const at::Tensor& output, const Batch& inputs,
                     Reference reference = Linear,
                     const OutputParityOptions& options = {}) {
  return FailureOf(
      [&] { EXPECT_OUTPUT_PARITY(output, inputs, reference, options); });
}

class OutputParity : public testing::Test {
 protected:
  Batch in_ = LayerInputs(at::kBFloat16);
};
DIST_SUITE(OutputParity, ShardingTest::Worlds({2, 3}).SameSeed());

TEST_F(OutputParity, PassesALayerThatTensorNearFails) {
  const at::Tensor output = RowParallel(in_);
  EXPECT_THAT(output, Not(TensorNear(Linear(in_))));
  EXPECT_OUTPUT_PARITY(output, {in_[0], in_[1], in_[2]},
                       [](const Batch& in) { return Linear(in); });
}

TEST_F(OutputParity, NamesABiasThatIsAddedOnEveryRank) {
  EXPECT_THAT(Checking(BiasOnEveryRank(in_), in_),
              Reports("parity: the output on ranks 0-",
                      absl::StrFormat("is %d times inputs[2]", WorldSize() - 1),
                      "on every rank"));
}

TEST_F(OutputParity, FindsAnErrorThatIsSmallInEachElement) {
  in_ = LayerInputs(at::kBFloat16, 16, 4096, 64);
  EXPECT_EQ(Checking(RowParallel(in_), in_), "");
  EXPECT_THAT(Checking(BiasOnEveryRank(in_), in_), Reports("parity: "));
  EXPECT_THAT(Checking(Linear(in_) * 1.03, in_),
              Reports("is 1.0", "times that of one process"));
}

TEST_F(OutputParity, FindsABiasThatIsNoLargerThanTheNoise) {
  const Batch in = {at::randn({2, 8192}).to(in_[0].options()),
                    at::randn({16, 8192}).to(in_[0].options()),
                    at::randn({16}).to(in_[0].options())};
  EXPECT_OUTPUT_PARITY(RowParallel(in), in, Linear);
  EXPECT_THAT(Checking(BiasOnEveryRank(in), in), Reports("times inputs[2]"));
}

TEST_F(OutputParity, FindsASmallBiasOfOneColumnInFloat16) {
  in_ = LayerInputs(at::kHalf, 256, 256, 1);
  in_[2].fill_(5e-4 / (WorldSize() - 1));
  EXPECT_OUTPUT_PARITY(RowParallel(in_), in_, Linear);
  EXPECT_THAT(Checking(BiasOnEveryRank(in_), in_), Reports("times inputs[2]"));
}

TEST_F(OutputParity, PassesPartialSumsThatAreLargeAndCancel) {
  in_ = {in_[0].abs(), in_[1].abs(), in_[2]};
  in_[1].slice(1, 128).neg_();
  EXPECT_OUTPUT_PARITY(RowParallel(in_), in_, Linear);
}

TEST_F(OutputParity, TakesWeightsInFloat8) {
  const Batch quantized = {in_[0], in_[1].to(at::kFloat8_e4m3fn), in_[2]};
  in_[1] = quantized[1].to(at::kBFloat16);
  const auto reference = [](const Batch& in) {
    return Linear({in[0], in[1].to(in[0].dtype()), in[2]});
  };
  EXPECT_OUTPUT_PARITY(RowParallel(in_), quantized, reference);
  EXPECT_THAT(Checking(BiasOnEveryRank(in_), quantized, reference),
              Reports("times inputs[2]"));
}

TEST_F(OutputParity, NamesAFactorAndAMissingSum) {
  EXPECT_THAT(Checking(RowParallel(in_) / WorldSize(), in_),
              Reports("(factor 1/W)"));
  EXPECT_THAT(Checking(PartialSum(in_) + in_[2] / WorldSize(), in_),
              Reports("Their sum is right"));
}

TEST_F(OutputParity, NamesAMisplacedSlice) {
  EXPECT_THAT(Checking(Linear(in_).roll(16, 1), in_),
              Reports("has a misplaced slice",
                      "dimension 1, the slice [0, 16) holds what one process "
                      "has at [48, 64)"));
  const at::Tensor of_another_rank =
      Linear(in_).flip(0).tensor_split(WorldSize())[Rank()].flip(0);
  EXPECT_THAT(Checking(of_another_rank, in_, Linear, {.split_dim = 0}),
              Reports("Along dimension 0, the slice [0, "));
}

TEST_F(OutputParity, NamesTheRankAndTheElementThatAreOff) {
  for (const double error : {0.5, double{NAN}, double{INFINITY}}) {
    const at::Tensor output = RowParallel(in_);
    if (Rank() == 1) output[3][5] += error;
    EXPECT_THAT(Checking(output, in_),
                Reports("the output on rank 1 differs", "[3, 5] on rank 1"));
  }
}

TEST_F(OutputParity, TakesAnOutputThatIsSplit) {
  EXPECT_OUTPUT_PARITY(ColumnParallel(in_), in_, Linear, {.split_dim = -1});
  const auto every_wth_row = [](int /*output*/, const at::Tensor& whole) {
    return whole.slice(0, Rank(), {}, WorldSize());
  };
  EXPECT_OUTPUT_PARITY(every_wth_row(0, Linear(in_)), in_, Linear,
                       {.part = every_wth_row});
  EXPECT_OUTPUT_PARITY(OwnRows({Linear(in_)}, Shares::kFirstEmpty)[0], in_,
                       Linear, {.split_dim = 0});
  EXPECT_THAT(Checking(ColumnParallel(in_), in_),
              Reports("parity: the output on rank 0 is bfloat16[64, ",
                      "set OutputParityOptions::split_dim"));
  EXPECT_THAT(
      Checking(ColumnParallel(in_).slice(1, 1), in_, Linear, {.split_dim = 1}),
      Reports("no rank has"));
  EXPECT_THAT(Checking(Linear(in_), in_, Linear, {.split_dim = 1}),
              Reports("the output on rank 1 is"));
  EXPECT_THAT(Checking(Linear(in_), in_, Linear, {.split_dim = 2}),
              Reports("error: split_dim is 2"));
}

TEST_F(OutputParity, TakesSeveralOutputsOfWhichARankMayLackSome) {
  const auto reference = [](const Batch& in) {
    return std::tuple(Linear(in), Linear(in).argmax(1), Linear(in).mean());
  };
  const at::Tensor logits = RowParallel(in_);
  const at::Tensor tokens = Rank() == 1 ? logits.argmax(1) : at::Tensor();
  EXPECT_OUTPUT_PARITY({logits, tokens, logits.mean()}, in_, reference);
  const auto checking = [&](const std::vector<at::Tensor>& outputs) {
    return FailureOf([&] { EXPECT_OUTPUT_PARITY(outputs, in_, reference); });
  };
  EXPECT_THAT(checking({logits, logits.argmin(1), logits.mean()}),
              Reports("parity: output 1 on ranks"));
  EXPECT_THAT(checking({logits, {}, logits.mean()}),
              Reports("error: no rank has output 1"));
  EXPECT_THAT(
      checking({logits}),
      Reports("error: rank 0 has 1 outputs, and the reference gives 3"));
}

TEST_F(OutputParity, TakesInfinitiesThatAreMeant) {
  const auto mask = [](const at::Tensor& logits) {
    return logits.masked_fill(at::ones_like(logits, at::kBool).triu(1),
                              -INFINITY);
  };
  const auto reference = [&](const Batch& in) { return mask(Linear(in)); };
  EXPECT_OUTPUT_PARITY(mask(RowParallel(in_)), in_, reference);
  EXPECT_THAT(
      Checking(mask(RowParallel(in_)).nan_to_num(0, 0, 0), in_, reference),
      Reports("parity: "));
  EXPECT_THAT(Checking(RowParallel(in_), in_,
                       [](const Batch& in) { return Linear(in).log(); }),
              Reports("error: the output is not finite"));
}

TEST_F(OutputParity, IsNotLoosenedByAWiderResultOrALargeMask) {
  const auto in_float32 = [](const at::Tensor& logits) {
    return logits.to(at::kFloat);
  };
  const auto masked = [](const at::Tensor& logits) {
    return logits.masked_fill(at::ones_like(logits, at::kBool).triu(8), -1e4);
  };
  for (at::Tensor (*last_step)(const at::Tensor&) : {+in_float32, +masked}) {
    const auto reference = [&](const Batch& in) {
      return last_step(Linear(in));
    };
    EXPECT_OUTPUT_PARITY(last_step(RowParallel(in_)), in_, reference);
    EXPECT_THAT(Checking(last_step(BiasOnEveryRank(in_)), in_, reference),
                Reports("parity: "));
  }
}

// Near ties send some tokens to the other expert, which must not loosen the
// rest.
TEST_F(OutputParity, TakesAMixtureOfExperts) {
  in_ = LayerInputs(at::kBFloat16, 256, 64, 18);
  const auto choose = [](const at::Tensor& all) {
    return at::where(all.select(1, 16).gt(all.select(1, 17)).unsqueeze(1),
                     all.slice(1, 0, 8), all.slice(1, 8, 16));
  };
  const auto reference = [&](const Batch& in) { return choose(Linear(in)); };
  EXPECT_OUTPUT_PARITY(choose(RowParallel(in_)), in_, reference);
  EXPECT_THAT(Checking(choose(RowParallel(in_)) * 1.1, in_, reference),
              Reports("parity: "));
}

TEST_F(OutputParity, NamesAParameterOfAModuleThatIsAddedAgain) {
  torch::nn::LinearImpl layer(256, 64);
  layer.to(Device(), at::kBFloat16);
  const at::Tensor output =
      BiasOnEveryRank({in_[0], layer.weight.detach(), layer.bias.detach()});
  EXPECT_THAT(FailureOf([&] { EXPECT_OUTPUT_PARITY(output, {in_[0]}, layer); }),
              Reports("times \"bias\""));
}

TEST_F(OutputParity, JoinsSlicesInTheOrderOfItsRanks) {
  if (Rank() > 1) return;
  EXPECT_OUTPUT_PARITY(Linear(in_).chunk(2)[1 - Rank()], in_, Linear,
                       {.split_dim = 0, .ranks = {1, 0}});
}

TEST_F(OutputParity, TakesAModuleAndLeavesItAsItWas) {
  for (const bool in_inference_mode : {false, true}) {
    const c10::InferenceMode mode(in_inference_mode);
    torch::nn::Sequential model(torch::nn::Linear(256, 64),
                                torch::nn::BatchNorm1d(64));
    model->to(Device(), at::kBFloat16);
    const at::Tensor weight = model->parameters()[0];
    const at::Tensor output = model->forward(in_[0]);
    const at::Tensor mean = model->buffers()[0].clone();
    const void* const memory = weight.const_data_ptr();
    EXPECT_OUTPUT_PARITY(output, {in_[0]}, model);
    EXPECT_OUTPUT_PARITY(
        -output, {in_[0]},
        [&](const Batch& in) { return -model->forward(in[0]); },
        {.model = model.ptr()});
    EXPECT_THAT(Checking(WorldSize() * output, {in_[0]}, model),
                Reports("(factor W)"));
    EXPECT_EQ(weight.const_data_ptr(), memory);
    EXPECT_TRUE(weight.requires_grad());
    EXPECT_THAT(model->buffers()[0], TensorEq(mean));
  }
}

TEST_F(OutputParity, AllowsForANarrowerDtypeOnlyIfItIsTold) {
  const Batch wide = {in_[0].to(at::kFloat), in_[1].to(at::kFloat),
                      in_[2].to(at::kFloat)};
  const at::Tensor output = RowParallel(in_).to(at::kFloat);
  EXPECT_THAT(Checking(output, wide), Reports("parity: "));
  EXPECT_OUTPUT_PARITY(output, wide, Linear, {.precision = at::kBFloat16});
  EXPECT_THAT(
      Checking(output, in_),
      Reports(
          "is float32[64, 64], and that of one process is bfloat16[64, 64]"));
}

TEST_F(OutputParity, RefusesAReferenceThatItCannotUse) {
  const at::Tensor output = Linear(in_);
  EXPECT_THAT(Checking(output, {in_[0]},
                       [&](const Batch& in) {
                         return at::linear(in[0], in_[1], in_[2]);
                       }),
              Reports("error: the reference does not run in float64",
                      "among the inputs"));
  EXPECT_THAT(Checking(output, {output}, torch::nn::Dropout()),
              Reports("error: a second call", "eval()"));
  EXPECT_THAT(
      Checking(output.slice(0, 0, 0), in_,
               [](const Batch& in) { return Linear(in).slice(0, 0, 0); }),
      Reports("nothing to compare"));
  EXPECT_THAT(Checking(output, in_,
                       [&](const Batch& /*in*/) { return output.clone(); }),
              Reports("error: the reference does not depend on its inputs"));
  const at::Tensor tokens = output.argmax(1);
  EXPECT_THAT(Checking(tokens, in_,
                       [&](const Batch& /*in*/) { return tokens.clone(); }),
              Reports("error: the reference does not depend on its inputs"));
  EXPECT_THAT(
      Checking(tokens, in_, [&](const Batch& /*in*/) { return tokens.clone(); },
               {.model = torch::nn::Linear(1, 1).ptr()}),
      Reports("error: the reference does not depend on its inputs"));
  EXPECT_THAT(Checking(output, {in_[1].to(at::kFloat8_e4m3fn)},
                       [&](const Batch& /*in*/) { return output.clone(); }),
              Reports("error: the reference does not depend on its inputs"));
  const auto count = [](const Batch& in) {
    return at::full({1}, in[0].numel(), at::kLong);
  };
  EXPECT_EQ(Checking(count(in_), in_, count), "");
  const auto chaotic = [](const Batch& in) {
    return (1000 * Linear(in)).sin();
  };
  EXPECT_THAT(Checking(chaotic(in_), in_, chaotic),
              Reports("error: ", "even zeros would pass"));
}

DIST_TEST(OutputParityInputs, MustBeTheSameOnAllRanks, World(2)) {
  const Batch in = LayerInputs(at::kFloat);
  EXPECT_THAT(Checking(Linear(in), in),
              Reports("error: inputs[", ".SameSeed()"));
  torch::nn::Linear model(4, 4);
  const at::Tensor x = at::ones({2, 4});
  EXPECT_THAT(Checking(model(x), {x}, model),
              Reports("error: reference.", ".SameSeed()"));
}

DIST_TEST(OutputParityInAMesh, IsAmongTheRanksOfOneAxis, World(4)) {
  const Mesh mesh({{"dp", 2}, {"tp", 2}});
  at::manual_seed(mesh.coordinate("dp"));
  const Batch in = LayerInputs(at::kFloat);
  const at::Tensor own =
      Linear(in).chunk(2, 1)[mesh.coordinate("tp")] + (Rank() == 3 ? 1 : 0);
  EXPECT_EQ(
      Checking(own, in, Linear, {.split_dim = 1, .ranks = mesh.group("tp")})
          .empty(),
      Rank() < 2);
}

// A block of a transformer, whose input is in[0].
template <typename Project>
at::Tensor Block(const Batch& in, Project project) {
  const at::Tensor hidden = at::gelu(at::layer_norm(in[0], {in[0].size(1)}));
  return project(Batch{hidden, in[1], in[2]}).relu();
}

class RandomLayers : public testing::TestWithParam<at::ScalarType> {};
INSTANTIATE_TEST_SUITE_P(, RandomLayers,
                         testing::Values(at::kBFloat16, at::kHalf, at::kFloat,
                                         at::kDouble),
                         testing::PrintToStringParamName());

// --lockstep_seed gives other layers.
DIST_TEST_P(RandomLayers, PassIfTheyAreRightAndFailIfNot,
            World(2, 3, 5).SameSeed()) {
  std::mt19937_64 random(Seed() + WorldSize());
  const auto pick = [&](const std::vector<int64_t>& sizes) {
    return sizes[random() % sizes.size()];
  };
  for (int trial = 0; trial < 10; ++trial) {
    Batch in = LayerInputs(GetParam(), pick({1, 2, 7, 32}),
                           pick({5, 17, 64, 300}), pick({1, 5, 24, 96}));
    // Terms of one sign add up to large sums, and rows may differ in scale.
    if (trial % 3 == 1) in = {in[0].abs(), in[1].abs(), in[2]};
    if (trial % 3 == 2)
      in[0] = in[0] * at::randn({in[0].size(0), 1}).exp().to(in[0].options());
    SCOPED_TRACE(
        c10::str("trial ", trial, ": ", in[0].sizes(), " by ", in[1].sizes()));
    EXPECT_OUTPUT_PARITY(RowParallel(in), in, Linear);
    EXPECT_OUTPUT_PARITY(ColumnParallel(in), in, Linear, {.split_dim = 1});
    EXPECT_OUTPUT_PARITY(Block(in, RowParallel), in,
                         [](const Batch& all) { return Block(all, Linear); });

    // In a few elements, a wrong result can be near the right one by chance.
    if (in[0].size(0) * in[1].size(0) < 20) continue;
    const at::Tensor right = RowParallel(in);
    const at::Tensor without_last_rank =
        SumOverRanks(PartialSum(in) * (Rank() < WorldSize() - 1)) + in[2];
    std::vector<at::Tensor> wrong = {right / WorldSize(), right * 1.2,
                                     without_last_rank};
    if (trial % 3 == 0 && in[2].numel() > 1)
      wrong.insert(wrong.end(), {BiasOnEveryRank(in), right.roll(1, 1)});
    for (size_t i = 0; i < wrong.size(); ++i)
      EXPECT_THAT(Checking(wrong[i], in), Reports("parity: "))
          << "wrong layer " << i;
  }
}

}  // namespace
}  // namespace lockstep::output_test
