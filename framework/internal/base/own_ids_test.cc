#include "lockstep/internal/base/own_ids.h"

#include <unistd.h>

#include <thread>

#include "gtest/gtest.h"

namespace lockstep::internal::inline base {
namespace {

bool AreRight() { return OwnPid() == getpid() && OwnThreadId() == gettid(); }

TEST(OwnIds, AreRightInEveryThreadAndFork) {
  EXPECT_TRUE(AreRight());
  EXPECT_EXIT(_exit(AreRight() ? 0 : 1), testing::ExitedWithCode(0), "");
  std::thread([] { EXPECT_TRUE(AreRight()); }).join();
}

}  // namespace
}  // namespace lockstep::internal::inline base
