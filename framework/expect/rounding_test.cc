#include "lockstep/expect/rounding.h"

#include <cmath>
#include <optional>

#include "lockstep/torch.h"

namespace lockstep::internal {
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

// As if nudges had changed the values by `change`.
Expectation Widened(const at::Tensor& values, const at::Tensor& change) {
  Noise noise(ExpectSums(values, 1, kInBfloat16));
  noise.Observe(values + change);
  return noise.Widened();
}

TEST(Rounding, FollowsTheDtypeTheTermsAndTheRanks) {
  const auto allowed = [](const Reduction& reduction) {
    return ExpectSums(at::ones({1}), 0, reduction).allowed.item<double>();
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
  EXPECT_THAT(Judge(Widened(tiny, tiny / 100), tiny / 2, tiny / 2),
              Optional(Field(&Divergence::details,
                             HasSubstr("As a whole it is 0.5 times"))));
}

}  // namespace
}  // namespace lockstep::internal
