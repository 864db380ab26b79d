// Tests with mistakes in rank 1 that only a sanitizer can detect.

#include <climits>
#include <cstdlib>
#include <thread>
#include <vector>

#include "lockstep/lockstep.h"

namespace lockstep {
namespace {

// Keeps the compiler from seeing the mistakes.
volatile int one = 1;
int* volatile pointer = nullptr;

DIST_TEST(Sanitized, Clean, World(2)) { Sync(); }

DIST_TEST(Sanitized, Overflow, World(2)) {
  if (Rank() == 1) one = INT_MAX + one;
}

DIST_TEST(Sanitized, OverflowAndKill,
          World(2).Inject(Fault::Kill(1, AtPoint("end")))) {
  if (Rank() == 1) one = INT_MAX + one;
  FaultPoint("end");
}

DIST_TEST(Sanitized, OverflowAndExit, World(2).ExpectDeath(1)) {
  if (Rank() == 0) return;
  one = INT_MAX + one;
  std::exit(1);
}

DIST_TEST(Sanitized, OverflowAndAbort, World(2).ExpectDeath(1)) {
  if (Rank() == 0) return;
  one = INT_MAX + one;
  std::abort();
}

DIST_TEST(Sanitized, InADeathTest, World(2)) {
  std::vector<int> numbers(1);
  pointer = numbers.data();
  EXPECT_DEATH(pointer[one] = 0, "heap-buffer-overflow");
}

DIST_TEST(Sanitized, OutOfBounds, World(2)) {
  std::vector<int> numbers(1);
  pointer = numbers.data();
  if (Rank() == 1) pointer[one] = 0;
  Sync();
}

DIST_TEST(Sanitized, Leak, World(2)) {
  for (int i = 0; i < 100 * Rank(); ++i) pointer = new int;
}

DIST_TEST(Sanitized, Race, World(2)) {
  if (Rank() == 0) return;
  std::thread other([] { one = 2; });
  // Unlike a join, this wait does not synchronize the threads.
  while (one != 2) std::this_thread::yield();
  other.join();
}

}  // namespace
}  // namespace lockstep
