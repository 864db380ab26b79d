// Tests that run as if Lockstep could not find gMock's registry of live mocks.

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lockstep/harness/internal/gtest/mock_registry.h"
#include "lockstep/internal/process/run_in_child.h"
#include "lockstep/internal/process/test_bridge.h"
#include "lockstep/lockstep.h"

namespace lockstep::internal {
namespace {

[[gnu::constructor]] void HideRegistry() { HideMockRegistryForTesting(); }

testing::MockFunction<void()> global_mock;

DIST_TEST(GlobalMock, Unmet, World(1)) { EXPECT_CALL(global_mock, Call); }

DIST_TEST(GlobalMock, Met, World(1)) {
  EXPECT_CALL(global_mock, Call);
  global_mock.Call();
}

DIST_TEST(Spawned, Passes, World(1).Spawn()) {}

TEST(Plain, Passes) {}

// Calls the bridge as the launcher does, which spares this program LibTorch.
TEST(Worker, IsForked) {
  const absl::StatusOr<std::string> failures = RunInChild(
      [] {
        std::string text;
        linked_test_bridge->Forward(
            [&](const TestFailure& failure) { text += failure.message; });
        linked_test_bridge->IgnoreInheritedMocks();
        linked_test_bridge->ExitForked([] {});
        return text;
      },
      absl::Minutes(1));
  EXPECT_EQ(failures.value(), "");
}

}  // namespace
}  // namespace lockstep::internal
