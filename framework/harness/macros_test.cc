// Each macro gives the right world, or the right skip, to the right tests.

#include <string>
#include <vector>

#include "lockstep/lockstep.h"

namespace lockstep {
namespace {

int SizeHere() { return InRank() ? WorldSize() : 0; }

Requirement Never() {
  return Predicate("a miracle", [] { return false; });
}

class Sized : public testing::TestWithParam<int> {};

DIST_TEST_P(Sized, ByItsParameter, World(GetParam())) {
  EXPECT_EQ(SizeHere(), GetParam());
}

DIST_TEST_P(Sized, SeveralTimes, World(GetParam(), GetParam() + 1).Spawn()) {
  const std::string name =
      testing::UnitTest::GetInstance()->current_test_info()->name();
  EXPECT_THAT(name, testing::EndsWith(std::to_string(SizeHere()) + "ranks"));
  EXPECT_THAT(SizeHere() - GetParam(), testing::AnyOf(0, 1));
}

TEST_P(Sized, OrNotAtAll) { EXPECT_EQ(SizeHere(), 0); }

INSTANTIATE_TEST_SUITE_P(Small, Sized, testing::Values(1, 3));

class Existing : public testing::Test {
 protected:
  const int size_when_built = SizeHere();
};

TEST_F(Existing, DefinedBeforeTheDeclaration) { EXPECT_EQ(size_when_built, 3); }
DIST_SUITE(Existing, World(3));
TEST_F(Existing, DefinedAfterIt) { EXPECT_EQ(size_when_built, 3); }
DIST_TEST_F(Existing, WithItsOwnWorld, World(2)) { EXPECT_EQ(SizeHere(), 2); }

TEST(ExistingNeighbour, IsLeftAlone) { EXPECT_EQ(SizeHere(), 0); }

using ExistingValues = Sized;
DIST_SUITE(ExistingValues, World(2));
TEST_P(ExistingValues, KeepThem) { EXPECT_EQ(SizeHere() + GetParam(), 9); }
INSTANTIATE_TEST_SUITE_P(Seven, ExistingValues, testing::Values(7));

using SizedSuite = Sized;
DIST_SUITE_P(SizedSuite, World(GetParam()));
TEST_P(SizedSuite, FollowsItsParameter) { EXPECT_EQ(SizeHere(), GetParam()); }
INSTANTIATE_TEST_SUITE_P(, SizedSuite, testing::Values(1, 2));

using TwoTypes = testing::Types<int, float>;

template <typename T>
class Typed : public testing::Test {};
TYPED_TEST_SUITE(Typed, TwoTypes);
DIST_SUITE(Typed, World(2));
TYPED_TEST(Typed, IsDistributed) { EXPECT_EQ(SizeHere(), 2); }

template <typename T>
class Pattern : public testing::Test {};
TYPED_TEST_SUITE_P(Pattern);
DIST_SUITE(Pattern, World(2));
TYPED_TEST_P(Pattern, IsDistributed) { EXPECT_EQ(SizeHere(), 2); }
REGISTER_TYPED_TEST_SUITE_P(Pattern, IsDistributed);
INSTANTIATE_TYPED_TEST_SUITE_P(Numbers, Pattern, TwoTypes);

// The tests from here on fail if they run, unless they are named Met.

TEST_IF(Conditional, Met, OnlyOn(Platform::kLinux)) { EXPECT_FALSE(InRank()); }
TEST_IF(Conditional, Unmet, OnlyOn(Platform::kLinux), Never()) { FAIL(); }

using ConditionalValues = Sized;
TEST_IF_P(ConditionalValues, Unmet, Never()) { FAIL(); }
INSTANTIATE_TEST_SUITE_P(, ConditionalValues, testing::Values(1));

SUITE_IF(ConditionalSuite, Never());
TEST(ConditionalSuite, Plain) { FAIL(); }
DIST_TEST(ConditionalSuite, Distributed, World(2)) { FAIL(); }

// A skip would hide any of the mistakes that the other tests look for.
class NothingElseSkips : public testing::Environment {
  void TearDown() override {
    const testing::UnitTest& unit = *testing::UnitTest::GetInstance();
    for (int i = 0; !InRank() && i < unit.total_test_suite_count(); ++i) {
      const testing::TestSuite& suite = *unit.GetTestSuite(i);
      for (int j = 0; j < suite.total_test_count(); ++j) {
        const testing::TestInfo& test = *suite.GetTestInfo(j);
        if (!test.result()->Skipped()) continue;
        EXPECT_THAT(suite.name(), testing::StartsWith("Conditional"));
        EXPECT_STRNE(test.name(), "Met");
      }
    }
  }
};

[[maybe_unused]] testing::Environment* const kWatch =
    testing::AddGlobalTestEnvironment(new NothingElseSkips);

}  // namespace
}  // namespace lockstep
