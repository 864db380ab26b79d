// The macros that define distributed and conditional tests.

#ifndef LOCKSTEP_HARNESS_MACROS_H_
#define LOCKSTEP_HARNESS_MACROS_H_

#include <vector>

#include "gtest/gtest.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/plan/declaration.h"

// Like TEST, TEST_F and TEST_P, but the test runs on every rank of a
// lockstep::World. The fixture is constructed, set up and torn down inside each
// rank. The expression for the world is evaluated after main() has started.
//
//   DIST_TEST(Ring, PassesToken, lockstep::World(2, 3)) { ... }
//
// The world of a DIST_TEST_P may depend on the parameter:
//
//   DIST_TEST_P(Mesh, Shards, lockstep::World(GetParam().ranks)) { ... }
#define DIST_TEST(suite, name, ...)                             \
  LOCKSTEP_DECLARE_(suite, name, LOCKSTEP_WORLD_(__VA_ARGS__)); \
  GTEST_TEST(suite, name)

#define DIST_TEST_F(fixture, name, ...)                           \
  LOCKSTEP_DECLARE_(fixture, name, LOCKSTEP_WORLD_(__VA_ARGS__)); \
  GTEST_TEST_F(fixture, name)

#define DIST_TEST_P(fixture, name, ...)                                      \
  LOCKSTEP_DECLARE_(fixture, name, LOCKSTEP_WORLD_P_(fixture, __VA_ARGS__)); \
  TEST_P(fixture, name)

// Distributes all TEST, TEST_F, TEST_P and typed tests of a suite, wherever in
// the binary they are defined. A DIST_TEST among them keeps its own world.
//
//   DIST_SUITE(ExistingFixture, lockstep::World(4));
//
// With DIST_SUITE_P the world may depend on GetParam().
//
// A fixture that derives from this one, or is an alias of it, needs a world of
// its own. Its tests fail with an error if they have none.
#define DIST_SUITE(fixture, ...) \
  LOCKSTEP_DECLARE_(fixture, , LOCKSTEP_WORLD_(__VA_ARGS__))

#define DIST_SUITE_P(fixture, ...) \
  LOCKSTEP_DECLARE_(fixture, , LOCKSTEP_WORLD_P_(fixture, __VA_ARGS__))

// Like TEST, TEST_F and TEST_P, but the test is skipped unless all requirements
// are met. A skipped test's fixture is not constructed.
//
//   TEST_IF(Kernel, Runs, lockstep::MinGpus(1), lockstep::GpuBf16()) { ... }
#define TEST_IF(suite, name, ...)                               \
  LOCKSTEP_DECLARE_(suite, name, LOCKSTEP_NEEDS_(__VA_ARGS__)); \
  GTEST_TEST(suite, name)

#define TEST_IF_F(fixture, name, ...)                             \
  LOCKSTEP_DECLARE_(fixture, name, LOCKSTEP_NEEDS_(__VA_ARGS__)); \
  GTEST_TEST_F(fixture, name)

#define TEST_IF_P(fixture, name, ...)                            \
  LOCKSTEP_DECLARE_(fixture, name, LOCKSTEP_NEEDS_(__VA_ARGS__), \
                    LOCKSTEP_PARAMETER_(fixture));               \
  TEST_P(fixture, name)

// Adds requirements to all tests of a suite, plain or distributed.
//
//   SUITE_IF(RpcTest, lockstep::BuiltWith(lockstep::Feature::kRpc));
#define SUITE_IF(fixture, ...) \
  LOCKSTEP_DECLARE_(fixture, , LOCKSTEP_NEEDS_(__VA_ARGS__))

// The rest is internal.

#define LOCKSTEP_JOIN_(a, b) LOCKSTEP_JOIN_EXPANDED_(a, b)
#define LOCKSTEP_JOIN_EXPANDED_(a, b) a##b

#define LOCKSTEP_DECLARE_(fixture_name, test_name, ...)                 \
  [[maybe_unused]] static const bool LOCKSTEP_JOIN_(lockstep_declared_, \
                                                    __COUNTER__) =      \
      ::lockstep::internal::Declare(                                    \
          {#fixture_name, #test_name, __FILE__, __LINE__, __VA_ARGS__})

#define LOCKSTEP_WORLD_(...) \
  []() -> ::lockstep::World { return __VA_ARGS__; }, nullptr

#define LOCKSTEP_NEEDS_(...) \
  nullptr, [] { return ::std::vector<::lockstep::Requirement>{__VA_ARGS__}; }

#define LOCKSTEP_PARAMETER_(fixture) \
  &::lockstep::internal::SelectParameter<fixture::ParamType>

#define LOCKSTEP_WORLD_P_(fixture, ...)                                \
  [] {                                                                 \
    struct Scope : fixture { /* NOLINT(bugprone-macro-parentheses) */  \
      static ::lockstep::World LockstepWorld() { return __VA_ARGS__; } \
    };                                                                 \
    return Scope::LockstepWorld();                                     \
  },                                                                   \
      nullptr, LOCKSTEP_PARAMETER_(fixture)

#endif  // LOCKSTEP_HARNESS_MACROS_H_
