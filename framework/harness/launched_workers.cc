#include "lockstep/harness/launched_workers.h"

#include <string>
#include <utility>

#include "gtest/gtest.h"
#include "lockstep/harness/death_tests.h"
#include "lockstep/harness/gtest_internals.h"
#include "lockstep/process/launch_seam.h"

namespace lockstep::internal {
namespace {

using Sink = std::function<void(const TestFailure&)>;

class Forwarder : public testing::EmptyTestEventListener {
 public:
  explicit Forwarder(Sink sink) : sink_(std::move(sink)) {}

  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.passed()) return;
    const char* file = result.file_name();
    const std::string reason =
        result.skipped() ? "A launched worker cannot skip its test. Skip "
                           "before the launch.\n"
                         : "";
    sink_({.file = file != nullptr ? file : "",
           .line = result.line_number(),
           .message = reason + result.message()});
  }

 private:
  const Sink sink_;
};

class Bridge final : public TestBridge {
  void Forward(Sink sink) override {
    GTEST_FLAG_SET(break_on_failure, false);
    GTEST_FLAG_SET(throw_on_failure, false);
    PreferFastDeathTests();
    UseDefaultReporters();
    DropListeners();
    Listeners().push_back(new Forwarder(std::move(sink)));
  }

  void Add(const TestFailure& failure) override {
    AddResult(testing::TestPartResult::kNonFatalFailure,
              failure.file.empty() ? nullptr : failure.file.c_str(),
              failure.line, failure.message);
  }
};

}  // namespace

void ServeLauncher(int argc, char** argv) {
  static Bridge bridge;
  linked_test_bridge = &bridge;
  if (linked_init_launcher != nullptr) linked_init_launcher(argc, argv);
}

}  // namespace lockstep::internal
