#include "lockstep/expect/tensor_matchers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "ATen/ATen.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/expect/internal/tensor_text.h"

namespace lockstep {
namespace {

constexpr int64_t kPrintedElements = 8;

struct Bounds {
  double rtol = 0;
  double atol = 0;
};

Bounds DefaultBounds(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kHalf:
      return {.rtol = 1e-3, .atol = 1e-5};
    case at::kBFloat16:
      return {.rtol = 1.6e-2, .atol = 1e-5};
    case at::kFloat:
      return {.rtol = 1.3e-6, .atol = 1e-5};
    case at::kDouble:
      return {.rtol = 1e-7, .atol = 1e-7};
    default:
      return {};
  }
}

using internal::Elements;
using internal::ElementText;
using internal::IndexText;
using internal::TypeText;
using internal::Widen;

class NearMatcher : public testing::MatcherInterface<const at::Tensor&> {
 public:
  NearMatcher(const at::Tensor& expected, Bounds bounds, bool equal_nan)
      : expected_(expected.detach().clone()),
        bounds_(bounds),
        equal_nan_(equal_nan) {}

  bool MatchAndExplain(const at::Tensor& actual,
                       testing::MatchResultListener* listener) const override {
    if (!actual.defined() || actual.is_meta()) {
      *listener << "which has no values";
      return false;
    }
    const bool same_shape = actual.sizes() == expected_.sizes();
    const bool same_dtype = actual.scalar_type() == expected_.scalar_type();
    if (!same_shape || !same_dtype) {
      *listener << "which differs in "
                << (same_shape   ? "dtype"
                    : same_dtype ? "shape"
                                 : "shape and dtype")
                << ": " << TypeText(actual) << " where " << TypeText(expected_)
                << " was expected";
      return false;
    }

    const at::Tensor ours = Elements(actual);
    const at::Tensor theirs = Elements(expected_);
    const at::Tensor differs = Near(ours, theirs).logical_not();
    if (!differs.any().item<bool>()) return true;
    if (listener->IsInterested()) *listener << Explain(ours, theirs, differs);
    return false;
  }

  void DescribeTo(std::ostream* out) const override { Describe("is", *out); }

  void DescribeNegationTo(std::ostream* out) const override {
    Describe("is not", *out);
  }

 private:
  bool IsExact() const { return bounds_.rtol == 0 && bounds_.atol == 0; }

  at::Tensor Near(const at::Tensor& actual, const at::Tensor& expected) const {
    // A double cannot hold every 64-bit integer.
    if (IsExact() && at::isIntegralType(actual.scalar_type(), true)) {
      return actual.eq(expected);
    }
    return at::isclose(Widen(actual), Widen(expected), bounds_.rtol,
                       bounds_.atol, equal_nan_);
  }

  std::string Explain(const at::Tensor& actual, const at::Tensor& expected,
                      const at::Tensor& differs) const {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const at::Tensor distance = (Widen(actual) - Widen(expected)).abs();
    const int64_t worst = distance.nan_to_num(kInfinity, kInfinity)
                              .masked_fill(differs.logical_not(), -1)
                              .argmax()
                              .item<int64_t>();
    const int64_t count = differs.sum().item<int64_t>();
    std::string text = absl::StrCat(
        "in which ", count, " of ", actual.numel(),
        " elements differ. The worst is at ",
        IndexText(worst, expected_.sizes()), ": ", ElementText(actual[worst]),
        " where ", ElementText(expected[worst]), " was expected");
    const double off = distance[worst].item<double>();
    if (!IsExact() && std::isfinite(off)) {
      const double size = Widen(expected[worst]).abs().item<double>();
      absl::StrAppend(&text, " (off by ", off, ", allowed ",
                      bounds_.atol + bounds_.rtol * size, ")");
    }
    if (text.ends_with("nan where nan was expected")) {
      text += " (TensorNear's equal_nan allows that)";
    }
    return text;
  }

  void Describe(const char* verb, std::ostream& out) const {
    out << verb << (IsExact() ? " equal to " : " near ");
    internal::PrintTensor(expected_, out);
    if (IsExact()) return;
    out << " (rtol " << bounds_.rtol << ", atol " << bounds_.atol << ")";
  }

  const at::Tensor expected_;
  const Bounds bounds_;
  const bool equal_nan_;
};

}  // namespace

testing::Matcher<const at::Tensor&> TensorNear(const at::Tensor& expected,
                                               const Tolerance& tolerance) {
  TORCH_CHECK(expected.defined() && !expected.is_meta(),
              "the expected tensor of a matcher has no values");
  const Bounds defaults = DefaultBounds(expected.scalar_type());
  const Bounds bounds{.rtol = tolerance.rtol.value_or(defaults.rtol),
                      .atol = tolerance.atol.value_or(defaults.atol)};
  for (const double bound : {bounds.rtol, bounds.atol}) {
    TORCH_CHECK(std::isfinite(bound) && bound >= 0, "a tolerance is ", bound,
                ", and must be finite and not negative");
  }
  return testing::MakeMatcher(
      new NearMatcher(expected, bounds, tolerance.equal_nan));
}

testing::Matcher<const at::Tensor&> TensorEq(const at::Tensor& expected) {
  return TensorNear(expected, {.rtol = 0, .atol = 0});
}

void internal::PrintTensor(const at::Tensor& tensor, std::ostream& out) {
  if (!tensor.defined()) {
    out << "an undefined tensor";
    return;
  }
  out << TypeText(tensor);
  if (!tensor.is_cpu()) out << " on " << tensor.device();
  if (tensor.is_meta()) return;

  const at::Tensor elements = Elements(tensor);
  std::vector<std::string> texts(std::min(elements.numel(), kPrintedElements));
  for (int64_t i = 0; i < std::ssize(texts); ++i) {
    texts[i] = ElementText(elements[i]);
  }
  if (elements.numel() > kPrintedElements) texts.emplace_back("...");
  out << " {" << absl::StrJoin(texts, ", ") << "}";
}

}  // namespace lockstep
