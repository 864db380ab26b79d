#include "lockstep/expect/internal/parity/rounding.h"

#include <cmath>
#include <optional>

#include "lockstep/torch.h"

namespace lockstep::internal::inline expect {
namespace {

using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::Optional;

constexpr Reduction kInBfloat16 = {at::kBFloat16, /*terms=*/100, /*ranks=*/2};

at::Tensor Values() { return at::arange(1, 101, at::kDouble).sin(); }

std::optional<Divergence> Judge(Expectation expectation,
                                const at::Tensor& on_rank_0,
                                const at::Tensor& on_rank_1) {
  expectation.shape = expectation.values.sizes().vec();
  return FindDivergence(
      expectation,
      {{.rank = 0, .values = on_rank_0}, {.rank = 1, .values = on_rank_1}}, 2);
}

// The tolerances after perturbations have changed the values by `change`.
Expectation Widened(const at::Tensor& values, const at::Tensor& change) {
  Noise noise(values, kInBfloat16, FloorOfModel(1, kInBfloat16));
  noise.ObservePerturbed(values + change);
  return noise.Widened();
}

TEST(Rounding, FollowsTheDtypeTheTermsAndTheRanks) {
  const auto allowed = [](const Reduction& reduction) {
    return ExpectSums(at::ones({1}), reduction).allowed.item<double>();
  };
  EXPECT_NEAR(allowed({at::kFloat, 100, 2}), 42 * std::exp2(-23), 1e-12);
  EXPECT_NEAR(allowed({at::kDouble, 10000, 7}), 403 * std::exp2(-52), 1e-20);
  EXPECT_NEAR(allowed(kInBfloat16), 2 * std::exp2(-7) + 40 * std::exp2(-23),
              1e-12);
}

TEST(Rounding, OfOneElementWidensNoOther) {
  const at::Tensor kink = at::zeros({100}, at::kDouble);
  kink[7] = 0.4;
  const Expectation expectation = Widened(Values(), kink);
  EXPECT_FALSE(Judge(expectation, Values() + kink, Values() + kink));
  EXPECT_TRUE(
      Judge(expectation, Values() + kink.roll(1), Values() + kink.roll(1)));
  EXPECT_THAT(Judge(expectation, Values(), Values() + kink),
              Optional(Field(&Divergence::details,
                             HasSubstr("differ from each other"))));
}

TEST(Rounding, HoweverLargeHidesNoFactor) {
  const Expectation expectation =
      Widened(Values(), 5 * Values().flip(0) + Values());
  EXPECT_THAT(Judge(expectation, Values() / 2, Values() / 2),
              Optional(testing::AllOf(
                  Field(&Divergence::predicate, HasSubstr("(factor 1/W)")),
                  Field(&Divergence::details, HasSubstr("may be rounding")))));
}

TEST(Rounding, IsAllThatATinyTensorWithoutASteadyScaleHas) {
  const at::Tensor tiny = Values() / 300;
  EXPECT_FALSE(Judge(Widened(tiny, -2 * tiny), -tiny, -tiny));
}

TEST(Rounding, OfTheModelHidesNothingInATinySteadyTensor) {
  const at::Tensor tiny = Values() * 1e-9;
  const Expectation expectation = Widened(tiny, tiny.flip(0) / 100);
  EXPECT_FALSE(Judge(expectation, tiny * 1.01, tiny * 1.01));
  EXPECT_TRUE(Judge(expectation, tiny * 2, tiny * 2));
  EXPECT_TRUE(Judge(expectation, tiny * 0, tiny * 0));
  EXPECT_TRUE(Judge(expectation, tiny, tiny + tiny.flip(0) / 10));
}

TEST(Rounding, HidesNoScaleThatSingleElementsWould) {
  const at::Tensor values = Values() / 100;
  values[0] = 1;
  const Expectation expectation = Widened(values, values.ne(1) * 0.01);
  const at::Tensor scaled = values * 1.015;
  scaled.slice(0, 1).mul_(2);
  EXPECT_THAT(Judge(expectation, scaled, scaled),
              Optional(Field(&Divergence::details, HasSubstr("As a whole"))));
}

TEST(Rounding, FollowsThePartsOfASumThatCancels) {
  const auto allowed = [](double sum, double part) {
    Noise noise(at::full({1}, sum, at::kDouble), kInBfloat16, 1e-3);
    noise.ObservePart(at::full({1}, part, at::kDouble));
    return noise.Widened().allowed.item<double>();
  };
  EXPECT_EQ(allowed(0, 0), 0);
  EXPECT_EQ(allowed(0, NAN), 0);
  EXPECT_NEAR(allowed(0, 0.01), 0.01 / 64, 1e-6);
  // The tolerance is capped, however large the parts are.
  EXPECT_EQ(allowed(0, 1e9), 1e-3);
  EXPECT_NEAR(allowed(1, 1e9), 0.25 + 1.0 / 64, 1e-4);
}

TEST(PartRepeated, KeepsTheShapeAndPicksAsRanksDo) {
  const auto rows = [](int parts, int probe) {
    return PartRepeated({at::arange(5), at::ones({}), {}}, parts, probe)[0];
  };
  const auto are = [](const std::vector<int64_t>& values) {
    return TensorEq(at::tensor(values));
  };
  EXPECT_THAT(rows(2, 0), are({0, 1, 2, 0, 1}));
  EXPECT_THAT(rows(2, 1), are({3, 4, 3, 4, 3}));
  EXPECT_THAT(rows(2, 2), are({0, 2, 4, 0, 2}));
  EXPECT_THAT(rows(2, 3), are({1, 3, 1, 3, 1}));
  EXPECT_THAT(rows(9, 1), are({4, 4, 4, 4, 4}));
}

}  // namespace
}  // namespace lockstep::internal::inline expect
