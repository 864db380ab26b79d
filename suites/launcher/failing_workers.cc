// Tests whose workers fail an assertion. With NO_HARNESS set, only GoogleTest
// runs them.

#include <cstdlib>
#include <stdexcept>

#include "lockstep/launch/launcher.h"
#include "lockstep/lockstep.h"

namespace {

void Launch() {
  lockstep::Launcher(
      {.ranks = 2, .start = lockstep::ParseStartMethod(std::getenv("METHOD"))})
      .Run([](const lockstep::Worker& worker) {
        if (std::getenv("SKIP") != nullptr && worker.rank() == 1)
          GTEST_SKIP() << "its own words";
        EXPECT_EQ(worker.rank(), 0) << "its own words";
        if (std::getenv("THROW") != nullptr && worker.rank() == 1)
          throw std::runtime_error("expected");
      });
}

}  // namespace

int main(int argc, char** argv) {
  if (std::getenv("NO_HARNESS") != nullptr) {
    lockstep::InitLauncher(argc, argv);
    try {
      Launch();
    } catch (const lockstep::LaunchError& error) {
      std::puts(error.what());
      return 1;
    }
    return 0;
  }
  lockstep::Init(&argc, argv);
  return RUN_ALL_TESTS();
}

DIST_TEST(Workers, FromARank, lockstep::World(1).NoGroup()) { Launch(); }

TEST(Workers, FromAPlainTest) { Launch(); }
