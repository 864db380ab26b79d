// Connects the test harness and the launcher, neither of which links the other.

#ifndef LOCKSTEP_INTERNAL_PROCESS_TEST_BRIDGE_H_
#define LOCKSTEP_INTERNAL_PROCESS_TEST_BRIDGE_H_

#include <filesystem>
#include <functional>
#include <string>

#include "absl/base/no_destructor.h"
#include "absl/functional/function_ref.h"

namespace lockstep::internal::inline check {
struct Finding;
}  // namespace lockstep::internal::inline check

namespace lockstep::internal::inline process {

struct TestFailure {
  std::string file;  // Empty if unknown.
  int line = -1;
  std::string message;
};

// The harness implements this interface, and the launcher calls it.
class TestBridge {
 public:
  // Is called in a worker. From now on, all failures go only to `sink`.
  virtual void Forward(std::function<void(const TestFailure&)> sink) = 0;

  // Is called in a worker that is a fork of its launcher. The unmet
  // expectations that mocks have now are left for the launcher to verify.
  virtual void IgnoreInheritedMocks() = 0;

  // Is the last thing that a forked worker does. It verifies the worker's
  // mocks, and calls `end`.
  virtual void ExitForked(absl::FunctionRef<void()> end) = 0;

  // Is called in the launching process, and fails the running test.
  virtual void Add(const TestFailure& failure) = 0;
  // Does the same for a finding, whose sentence must be a whole one.
  virtual void Add(const Finding& finding) = 0;

  // Returns whether the checker is on, and so must see the workers' calls.
  virtual bool ChecksCalls() = 0;

 protected:
  ~TestBridge() = default;
};

// This is null until lockstep::Init(), and so in a program without the harness.
inline TestBridge* linked_test_bridge = nullptr;

// This is set to InitLauncher() before main(), if the program has the launcher.
inline void (*linked_init_launcher)(int argc, char** argv) = nullptr;

// Returns a directory that is removed even if this process and all its
// descendants are killed at once. It is empty unless the process is a rank or a
// worker.
inline std::filesystem::path& GuardedDir() {
  static absl::NoDestructor<std::filesystem::path> dir;
  return *dir;
}

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_TEST_BRIDGE_H_
