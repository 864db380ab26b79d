// Uses Lockstep wrongly. $MISTAKE picks a mistake for main() to make.

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "lockstep/lockstep.h"

namespace {

using lockstep::World;

DIST_TEST(World, Empty, World(0)) {}
DIST_TEST(World, Negative, World(2, -1)) {}
DIST_TEST(World, Huge, World(1025)) {}
DIST_TEST(World, BadVersion, World(1).RunIf(lockstep::MinLibTorch("new"))) {}

DIST_TEST(World, PredicateThrows,
          World(1).RunIf(lockstep::Predicate("luck", []() -> bool {
            throw std::runtime_error("no luck");
          }))) {}

DIST_TEST(World, Fine, World(1)) {}

TEST(Outside, Rank) { lockstep::Rank(); }
TEST(Outside, Sync) { lockstep::Sync(); }

class Twice : public testing::Test {};
DIST_SUITE(Twice, World(1));
DIST_SUITE(Twice, World(2));
TEST_F(Twice, Declared) {}

// These declarations are as if from a header that two files include.
// clang-format off
#define DECLARE_IN_A_HEADER(name) namespace name { DIST_SUITE(Shared, World(1)); }
// clang-format on
class Shared : public testing::Test {};
#define DECLARE_TWICE() DECLARE_IN_A_HEADER(one) DECLARE_IN_A_HEADER(other)
DECLARE_TWICE()
TEST_F(Shared, Declared) { EXPECT_EQ(lockstep::WorldSize(), 1); }

class Base : public testing::Test {};
DIST_SUITE(Base, World(2));
TEST_F(Base, HasRanks) { EXPECT_EQ(lockstep::WorldSize(), 2); }

using Alias = Base;
TEST_F(Alias, Escapes) {}
class Derived : public Base {};
TEST_F(Derived, Escapes) {}
TEST_IF_F(Derived, WithACondition, lockstep::MinGpus(0)) {}
class Deeper : public testing::WithParamInterface<int>, public Derived {};
TEST_P(Deeper, Escapes) {}
INSTANTIATE_TEST_SUITE_P(, Deeper, testing::Values(1));
template <typename T>
class Typed : public Base {};
TYPED_TEST_SUITE(Typed, testing::Types<int>);
TYPED_TEST(Typed, Escapes) {}

class OwnWorld : public Base {};
DIST_SUITE(OwnWorld, World(3));
TEST_F(OwnWorld, Runs) { EXPECT_EQ(lockstep::WorldSize(), 3); }
class Plain : public testing::Test {};
TEST_F(Plain, Runs) { EXPECT_FALSE(lockstep::InRank()); }
using DistributedPlain = Plain;
DIST_SUITE(DistributedPlain, World(1));
TEST_F(DistributedPlain, Runs) { EXPECT_TRUE(lockstep::InRank()); }

class Late : public testing::Test {
  void TestBody() override { EXPECT_EQ(lockstep::WorldSize(), 2); }
};
DIST_SUITE(LateSingle, World(2));
DIST_SUITE(LateMany, World(2, 3));

void Register(const char* suite) {
  testing::RegisterTest(suite, "Test", nullptr, nullptr, __FILE__, __LINE__,
                        [] { return new Late; });
}

}  // namespace

int main(int argc, char** argv) {
  const char* variable = std::getenv("MISTAKE");
  const std::string mistake = variable != nullptr ? variable : "";
  if (mistake == "no Init") {
    testing::InitGoogleTest(&argc, argv);
  } else {
    lockstep::Init(&argc, argv);
  }
  Register(mistake == "typo" ? "LateSingel" : "LateSingle");
  Register("LateMany");
  return RUN_ALL_TESTS();
}
