// Where the harness and the launcher meet, though neither links the other.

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

// What the harness does for the launcher.
class TestBridge {
 public:
  // In a worker: gives all failures from now on to `sink` alone.
  virtual void Forward(std::function<void(const TestFailure&)> sink) = 0;

  // In a worker that is a fork of its launcher: leaves the expectations that
  // mocks have now, and that are not met yet, for the launcher to check.
  virtual void ExcuseInheritedMocks() = 0;

  // The last act of any forked worker: checks its mocks, and calls `end`.
  virtual void EndForked(absl::FunctionRef<void()> end) = 0;

  // In the process that launched it: fails the running test.
  virtual void Add(const TestFailure& failure) = 0;
  // The same, for a finding whose sentence is whole.
  virtual void Add(const Finding& finding) = 0;

  // Whether the checker is on, and so is to see the workers' calls.
  virtual bool ChecksCalls() = 0;

 protected:
  ~TestBridge() = default;
};

// Null until lockstep::Init(), and so in a program without the harness.
inline TestBridge* linked_test_bridge = nullptr;

// InitLauncher(), or null in a program without the launcher. Set before main().
inline void (*linked_init_launcher)(int argc, char** argv) = nullptr;

// A directory that is removed even if this process and all its descendants are
// killed at once. Empty unless the process is a rank or a worker.
inline std::filesystem::path& GuardedDir() {
  static absl::NoDestructor<std::filesystem::path> dir;
  return *dir;
}

}  // namespace lockstep::internal::inline process

#endif  // LOCKSTEP_INTERNAL_PROCESS_TEST_BRIDGE_H_
