// Arguments and results of every kind arrive as they were sent.

#include <array>
#include <cmath>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "suites/models/launches.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

template <typename T>
T Echo(const Worker& /*worker*/, T value) {
  return value;
}

class Values : public EachStartMethod {};
LOCKSTEP_LAUNCHING_SUITE(Values);

enum class Colour : char { kRed, kBlue };

struct Tree {
  std::string name;
  std::optional<double> weight;
  std::vector<Tree> children;
  bool operator==(const Tree&) const = default;
};

TEST_P(Values, PlainOnesAndContainersGoThereAndBack) {
  using std::string_literals::operator""s;
  const auto all = std::tuple(
      true, 'x', -5, uint64_t{1} << 63, 0.1, Colour::kBlue, absl::Seconds(3),
      std::chrono::hours(2), c10::Device(c10::kCUDA, 3), at::kBFloat16,
      "a\0\xff"s, ""s, std::filesystem::path("a/b"),
      std::vector<bool>{true, false}, std::vector<float>(),
      std::deque<int>{1, 2}, std::list<std::string>{"a", ""},
      std::multiset<int>{2, 2, 1}, std::array<int, 3>{4, 5, 6},
      std::map<std::string, std::vector<int>>{{"a", {1}}, {"b", {}}},
      std::unordered_map<int, Colour>{{1, Colour::kRed}},
      absl::flat_hash_map<std::string, int>{{"k", 2}},
      absl::InlinedVector<int, 2>{1, 2, 3}, c10::SmallVector<int, 2>{4},
      std::optional<std::optional<int>>(std::in_place),
      std::variant<std::monostate, int, std::string>("v"),
      Tree{"root", std::nullopt, {{"leaf", 1.5}}});
  const auto results = On(2).Run(Echo<std::decay_t<decltype(all)>>, all);
  EXPECT_TRUE(results[0] == all && results[1] == all);
}

int Twice(int value) { return 2 * value; }

TEST_P(Values, FunctionsAreFoundInTheProgramAndInItsLibraries) {
  const auto results = On(1).Run(
      [](const Worker&, int (*own)(int), double (*root)(double), void (*none)(),
         std::string& text) {
        return std::tuple(own(4), root(27), none == nullptr, text += "!");
      },
      Twice, static_cast<double (*)(double)>(std::cbrt), nullptr, "converted");
  EXPECT_THAT(results, ElementsAre(testing::FieldsAre(8, testing::DoubleEq(3),
                                                      true, "converted!")));
}

TEST_P(Values, AHundredMegabytesGoThereAndBack) {
  std::string text(size_t{100} << 20, 'a');
  for (size_t i = 0; i < text.size(); i += 4093) text[i] = static_cast<char>(i);
  const auto results = On(2).Run(Echo<std::string>, text);
  EXPECT_TRUE(results[0] == text && results[1] == text);
}

struct Padding {
  virtual ~Padding() = default;
  int64_t unused = -1;
};
struct Count {
  int value = 0;
};
class Counter : public Padding, public Count {
 public:
  explicit Counter(std::string own_name) : name(std::move(own_name)) {}
  int SaveState() const { return value; }
  void LoadState(int state) { value = state; }

  const std::string name;
  bool no_part_of_the_state = false;
};

TEST_P(Values, AnObjectIsRebuiltWithOnlyItsState) {
  const Portable<Counter> counter = MakePortable<Counter>("steps");
  counter->value = 5;
  counter->no_part_of_the_state = true;
  const auto results = On(2).Run(
      [](const Worker& worker, const Portable<Count>& base,
         Portable<Counter> own, const Portable<Counter>& none) {
        EXPECT_FALSE(none || own->no_part_of_the_state);
        base->value += worker.rank();
        return own;
      },
      counter, counter, Portable<Counter>());
  EXPECT_EQ(results[1]->name, "steps");
  EXPECT_EQ(results[1]->value, 6);
  EXPECT_EQ(counter->value, 5);
}

struct Average {
  explicit Average(Portable<Counter> own) : counter(std::move(own)) {}
  at::Tensor SaveState() const { return sum; }
  void LoadState(at::Tensor state) { sum = std::move(state); }

  Portable<Counter> counter;
  at::Tensor sum = at::zeros(1);
};

TEST_P(Values, AnObjectsStateIsPrivateAndItsArgumentsAreTheOthers) {
  const Portable<Counter> counter = MakePortable<Counter>("steps");
  const Portable<Average> average = MakePortable<Average>(counter);
  counter->value = 5;
  average->sum += 10;
  const auto results = On(2).Run(
      [](const Worker& worker, Portable<Average> own,
         const Portable<Counter>& own_counter) {
        EXPECT_EQ(own->counter.get(), own_counter.get());
        own->sum += own->counter->value++ + worker.rank();
        return own;
      },
      average, counter);
  EXPECT_EQ(results[1]->sum.item<int>(), 16);
  EXPECT_EQ(results[1]->counter->value, 6);
  EXPECT_EQ(average->sum.item<int>(), 10);
}

// Views of a few storages, with every kind of stride.
std::vector<at::Tensor> RandomTensors(unsigned seed) {
  constexpr at::ScalarType kTypes[] = {
      at::kBool,     at::kByte,  at::kShort,  at::kLong,        at::kHalf,
      at::kBFloat16, at::kFloat, at::kDouble, at::kComplexFloat};
  std::mt19937 random(seed);
  const auto below = [&](int64_t end) {
    return static_cast<int64_t>(random() % end);
  };
  std::vector<at::Tensor> tensors;
  while (tensors.size() < 200) {
    const at::Tensor base = (at::arange(200) * (below(9) + 1) % 101)
                                .to(kTypes[below(std::size(kTypes))]);
    if (base.is_complex()) base.mul_(c10::complex<double>(1, 2));
    for (int64_t views = below(3) + 1; views > 0; --views) {
      std::vector<int64_t> sizes(below(4));
      std::vector<int64_t> strides(sizes.size());
      for (int64_t& size : sizes) size = below(5);
      for (int64_t& stride : strides) stride = below(20);
      at::Tensor view = base.as_strided(sizes, strides, below(20));
      if (view.is_complex())
        view = below(2) == 0 ? view.conj() : at::imag(view.conj());
      tensors.push_back(view.is_floating_point() && below(2) == 0
                            ? view.detach().requires_grad_()
                            : view);
    }
  }
  return tensors;
}

void ExpectAsMade(const std::vector<at::Tensor>& tensors, unsigned seed) {
  const std::vector<at::Tensor> made = RandomTensors(seed);
  ASSERT_EQ(tensors.size(), made.size());
  for (size_t i = 0; i < made.size(); ++i) {
    SCOPED_TRACE(i);
    ASSERT_THAT(tensors[i], TensorEq(made[i]));
    ASSERT_EQ(tensors[i].strides(), made[i].strides());
    ASSERT_EQ(tensors[i].requires_grad(), made[i].requires_grad());
    ASSERT_EQ(tensors[i].is_alias_of(tensors[i / 2 * 2]),
              made[i].is_alias_of(made[i / 2 * 2]));
  }
}

TEST_P(Values, TensorsKeepTheirLayoutSharedOrCopied) {
  const auto results = On(1).Run(
      [](const Worker&, const std::vector<at::Tensor>& shared) {
        ExpectAsMade(shared, 1);
        return RandomTensors(2);
      },
      RandomTensors(1));
  ExpectAsMade(results[0], 2);
}

TEST_P(Values, UndefinedEmptyAndRepeatedTensorsStaySo) {
  const at::Tensor twice = at::ones(2);
  const auto results =
      On(1).Run(Echo<std::vector<at::Tensor>>,
                std::vector{at::Tensor(), at::empty({0, 3}), twice, twice});
  EXPECT_FALSE(results[0][0].defined());
  EXPECT_THAT(results[0][1].sizes(), ElementsAre(0, 3));
  EXPECT_TRUE(results[0][2].is_same(results[0][3]));
  EXPECT_THAT(twice.resize_({5000}).slice(0, 0, 2), TensorEq(at::ones(2)));
  EXPECT_FALSE(IsShared(twice));
}

DIST_TEST(Tensors, ThatAreNotDenseAreRefused, Parent()) {
  for (const at::Tensor& tensor :
       {at::eye(2).to_sparse(), at::empty({2}, at::kMeta)}) {
    EXPECT_THAT([&] { Launcher({}).Run(Echo<at::Tensor>, tensor); },
                ThrowsMessage<std::invalid_argument>(
                    HasSubstr("cannot travel to another process")));
  }
}

}  // namespace
}  // namespace lockstep
