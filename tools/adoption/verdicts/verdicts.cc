// A case for each thing that CTest must tell apart. Some fail on purpose.

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

#include "lockstep/lockstep.h"

namespace lockstep {
namespace {

DIST_TEST(Verdict, GetsArgumentsAndProperties, World(2)) {
  EXPECT_EQ(Seed(), 7);
  EXPECT_STREQ(std::getenv("GREETING"), "hello there");
}

DIST_TEST(Verdict, IsListedWithOddSigns,
          World(2).RunIf(Predicate("a; \"b\" ] [[ \\", [] { return true; }))) {
  EXPECT_EQ(WorldSize(), 2);
}

DIST_TEST(Verdict, Skips, World(2)) { GTEST_SKIP(); }

DIST_TEST(Verdict, IsAlone, World(2).RunIf(Standalone())) {
  EXPECT_TRUE(InRank());
}

DIST_TEST(Verdict, NeedsGpus, World(2).RunIf(MinGpus(99))) { FAIL(); }

DIST_TEST(Verdict, FailsAndPrintsASkip, World(2)) {
  std::puts("[  SKIPPED ] Some.Other");
  FAIL();
}

// With a static gMock, Lockstep searches this program's data.
alignas(1 << 16) char guard[1 << 16];
const bool kIsGuarded = mprotect(guard, sizeof guard, PROT_NONE) == 0;

DIST_TEST(Verdict, HasAGuardPage, World(1)) { EXPECT_TRUE(kIsGuarded); }

struct MockMeter {
  MOCK_METHOD(void, Tick, ());
};
MockMeter global_meter;

DIST_TEST(Verdict, LeavesAGlobalMockUnmet, World(2)) {
  EXPECT_CALL(global_meter, Tick);
}

TEST(Verdict, IsLeftOut) { FAIL(); }

TEST(Verdict, ExitsWith0) { std::exit(0); }

TEST(Verdict, ExitsAsIfSkipped) { std::exit(77); }

}  // namespace
}  // namespace lockstep
