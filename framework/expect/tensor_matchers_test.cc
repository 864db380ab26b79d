#include "lockstep/expect/tensor_matchers.h"

#include <cmath>
#include <limits>
#include <string>
#include <tuple>

#include "ATen/ATen.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::PrintToString;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::string WhyNot(const at::Tensor& actual,
                   const testing::Matcher<const at::Tensor&>& matcher) {
  testing::StringMatchResultListener listener;
  EXPECT_FALSE(matcher.MatchAndExplain(actual, &listener));
  return listener.str();
}

TEST(TensorNear, HasAToleranceForEachDtype) {
  for (const auto& [dtype, rtol, atol] : {std::tuple(at::kHalf, 1e-3, 1e-5),
                                          {at::kBFloat16, 1.6e-2, 1e-5},
                                          {at::kFloat, 1.3e-6, 1e-5},
                                          {at::kComplexFloat, 1.3e-6, 1e-5},
                                          {at::kDouble, 1e-7, 1e-7}}) {
    SCOPED_TRACE(dtype);
    const auto number = [&](double value) {
      return at::full({1}, value, dtype);
    };
    EXPECT_THAT(number(1024 * (1 + 0.9 * rtol)), TensorNear(number(1024)));
    EXPECT_THAT(number(1024 * (1 + 2 * rtol)), Not(TensorNear(number(1024))));
    EXPECT_THAT(number(0.9 * atol), TensorNear(number(0)));
    EXPECT_THAT(number(1.1 * atol), Not(TensorNear(number(0))));
  }
}

TEST(TensorNear, TakesEitherToleranceAlone) {
  const at::Tensor ten = at::full({2}, 10.0);
  EXPECT_THAT(ten + 0.5, TensorNear(ten, {.atol = 0.6}));
  EXPECT_THAT(ten + 0.5, TensorNear(ten, {.rtol = 0.06}));
  EXPECT_THAT(ten + 0.5, Not(TensorNear(ten, {.rtol = 0.04})));
  EXPECT_THROW(TensorNear(ten, {.atol = -1}), c10::Error);
  EXPECT_THROW(TensorNear(ten, {.rtol = NAN}), c10::Error);
}

TEST(TensorNear, ComparesLargeIntegersExactly) {
  const at::Tensor large = at::full({1}, int64_t{1} << 60, at::kLong);
  EXPECT_THAT(WhyNot(large + 1, TensorNear(large)),
              HasSubstr("1152921504606846977 where 1152921504606846976"));
}

TEST(TensorNear, NanEqualsNothingUnlessAsked) {
  const at::Tensor odd = at::tensor({NAN, kInfinity});
  EXPECT_THAT(odd, Not(TensorNear(odd)));
  EXPECT_THAT(WhyNot(odd, TensorNear(odd)), HasSubstr("equal_nan allows"));
  EXPECT_THAT(odd, TensorNear(odd, {.equal_nan = true}));
  EXPECT_THAT(-odd, Not(TensorNear(odd, {.equal_nan = true})));
  EXPECT_THAT(at::ones({1}), Not(TensorNear(at::tensor({kInfinity}))));
}

TEST(TensorNear, NeitherBroadcastsNorPromotes) {
  EXPECT_EQ(WhyNot(at::ones({2, 1}), TensorNear(at::ones({2}))),
            "which differs in shape: float32[2, 1] where float32[2] was "
            "expected");
  EXPECT_EQ(WhyNot(at::ones({2}, at::kDouble), TensorNear(at::ones({2}))),
            "which differs in dtype: float64[2] where float32[2] was expected");
  EXPECT_THAT(at::ones({0, 2}), Not(TensorNear(at::ones({0, 3}))));
}

TEST(TensorNear, IgnoresStridesLayoutAndAutograd) {
  const at::Tensor matrix = at::arange(6.0).view({2, 3});
  EXPECT_THAT(matrix.t(), TensorNear(matrix.t().contiguous()));
  EXPECT_THAT(matrix.to_sparse(), TensorNear(matrix));
  EXPECT_THAT(matrix.clone().requires_grad_(), TensorNear(matrix));
  EXPECT_THAT(at::ones({0, 2}), TensorNear(at::ones({0, 2})));
}

TEST(TensorNear, KeepsACopyOfWhatIsExpected) {
  const at::Tensor tensor = at::zeros({2});
  const auto as_before = TensorNear(tensor);
  tensor.add_(1);
  EXPECT_THAT(tensor, Not(as_before));
}

TEST(TensorNear, ATensorWithoutValuesMatchesNothing) {
  EXPECT_EQ(WhyNot({}, TensorNear(at::ones({1}))), "which has no values");
  EXPECT_THROW(TensorNear({}), c10::Error);
}

TEST(TensorNear, CountsTheDifferencesAndPointsAtTheWorst) {
  // The largest difference is within its element's tolerance.
  const at::Tensor expected = at::tensor({1e9F, 0.F, 0.F, 0.F}).view({2, 2});
  const at::Tensor actual =
      at::tensor({1e9F + 64, 1.F, 2.5F, 0.F}).view({2, 2});
  EXPECT_EQ(WhyNot(actual, TensorNear(expected)),
            "in which 2 of 4 elements differ. The worst is at [1, 0]: 2.5 "
            "where 0 was expected (off by 2.5, allowed 1e-05)");
  EXPECT_THAT(WhyNot(at::tensor({5.F, NAN}), TensorNear(at::zeros({2}))),
              HasSubstr("at [1]: nan where 0"));
}

TEST(TensorEq, FindsAnyOneChangedElementOfAnyDtype) {
  at::manual_seed(1);
  const auto below = [](int64_t bound) {
    return at::randint(bound, {}, at::kLong).item<int64_t>();
  };
  for (const at::ScalarType dtype :
       {at::kBool, at::kByte, at::kChar, at::kLong, at::kUInt16, at::kUInt64,
        at::kFloat8_e4m3fn, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble,
        at::kComplexDouble}) {
    SCOPED_TRACE(dtype);
    const at::Tensor values = at::zeros({1 + below(4), 1 + below(4)});
    const auto matcher = TensorEq(values.to(dtype));
    EXPECT_THAT(values.to(dtype), matcher);

    const int64_t row = below(values.size(0));
    const int64_t column = below(values.size(1));
    values[row][column] = 1;
    EXPECT_THAT(WhyNot(values.to(dtype), matcher),
                AllOf(HasSubstr("in which 1 of"),
                      HasSubstr(c10::str("at [", row, ", ", column, "]"))));
  }
}

TEST(TensorEq, ComparesTheValuesOfQuantizedTensors) {
  const auto quantized = [](float value, double scale) {
    return at::quantize_per_tensor(at::tensor({value}), scale, 0, at::kQInt8);
  };
  EXPECT_THAT(quantized(1, 0.5), TensorEq(quantized(1, 0.25)));
  EXPECT_THAT(WhyNot(quantized(1, 0.5), TensorEq(quantized(0.5, 0.25))),
              HasSubstr("1 where 0.5 was expected"));
}

TEST(PrintTo, ShowsDtypeShapeAndTheFirstElements) {
  EXPECT_EQ(PrintToString(at::arange(1000).view({10, 100})),
            "int64[10, 100] {0, 1, 2, 3, 4, 5, 6, 7, ...}");
  EXPECT_EQ(PrintToString(at::full({}, 0.1)), "float32[] {0.1}");
  EXPECT_EQ(PrintToString(at::Tensor()), "an undefined tensor");
}

}  // namespace
}  // namespace lockstep
