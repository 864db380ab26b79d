#include "lockstep/harness/internal/rank/launched_workers.h"

#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "gtest/gtest.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/check/internal/common/recorder.h"
#include "lockstep/harness/internal/common/call_rows.h"
#include "lockstep/harness/internal/gtest/death_tests.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/gtest/live_mocks.h"
#include "lockstep/harness/internal/rank/finding_message.h"
#include "lockstep/harness/internal/rank/rank_link.h"
#include "lockstep/internal/process/run_in_child.h"
#include "lockstep/internal/process/test_bridge.h"

namespace lockstep::internal::inline rank {
namespace {

using Sink = std::function<void(const TestFailure&)>;

class WorkerResultForwarder : public testing::EmptyTestEventListener {
 public:
  explicit WorkerResultForwarder(Sink sink) : sink_(std::move(sink)) {}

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

// Probing the mocks takes this long only if another thread held a lock at the
// fork.
constexpr absl::Duration kMockProbeLimit = absl::Seconds(10);

std::string PlaceOf(const TestFailure& failure) {
  return absl::StrCat(failure.file, ":", failure.line);
}

bool check_launches = false;

class Bridge final : public TestBridge {
  void Forward(Sink sink) override {
    sink_ = std::move(sink);
    inherited_.emplace();
    GTEST_FLAG_SET(break_on_failure, false);
    GTEST_FLAG_SET(throw_on_failure, false);
    PreferFastDeathTests();
    UseDefaultReporters();
    DropListeners();
    Listeners().push_back(new WorkerResultForwarder(
        [this](const TestFailure& failure) { sink_(failure); }));
  }

  // Verifying mocks clears their expectations, so it is done in a child
  // process.
  void IgnoreInheritedMocks() override {
    if (!CanVerifyLiveMocks()) return;  // ExitForked() reports it.
    const absl::StatusOr<std::string> places = RunInChild(
        [&] {
          std::string text;
          sink_ = [&](const TestFailure& failure) {
            text += PlaceOf(failure) + "\n";
          };
          VerifyLiveMocks();
          return text;
        },
        kMockProbeLimit);
    inherited_.reset();
    if (!places.ok()) {
      return sink_(
          {.line = -1,
           .message = absl::StrCat(
               "The mocks of this forked worker cannot be checked: ",
               places.status().message(),
               ". Another thread may have been in a mock's call at the fork. "
               "Launch by spawn or fork server.")});
    }
    const std::vector<std::string> lines = absl::StrSplit(*places, '\n');
    inherited_.emplace(lines.begin(), lines.end());
  }

  void ExitForked(absl::FunctionRef<void()> end) override {
    if (!inherited_) return end();
    if (!CanVerifyLiveMocks()) {
      sink_({.message =
                 "The mocks of this forked worker cannot be checked, because "
                 "Lockstep cannot find them in this version of gMock. Launch "
                 "by spawn, or use GoogleTest 1.12 to 1.18."});
      return end();
    }
    DropListeners();
    Listeners().push_back(
        new WorkerResultForwarder([this](const TestFailure& failure) {
          if (inherited_->extract(PlaceOf(failure)).empty()) sink_(failure);
        }));
    VerifyLiveMocks();
    end();
  }

  void Add(const TestFailure& failure) override {
    AddResult(testing::TestPartResult::kNonFatalFailure,
              failure.file.empty() ? nullptr : failure.file.c_str(),
              failure.line, failure.message);
  }

  void Add(const Finding& finding) override {
    std::set<std::string> stacks;
    for (const Row& row : finding.rows) {
      if (!row.raw_stack.empty()) stacks.insert(row.raw_stack);
    }
    const std::string table =
        finding.rows.empty()
            ? ""
            : FormatCallRows(finding.rows, Symbolize(stacks, absl::Seconds(1)));
    Add(TestFailure{.message = FailureMessageFor(
                        {finding.kind, finding.sentence,
                         table + absl::StrJoin(finding.notes, "\n")})});
  }

  bool ChecksCalls() override {
    return RankLinkIsOpen() || sink_ ? ActiveRecorder() != nullptr
                                     : check_launches;
  }

  Sink sink_;
  // The files and lines of the unmet expectations that this worker inherited,
  // or nothing if they could not be found.
  std::optional<std::multiset<std::string>> inherited_;
};

}  // namespace

void CheckLaunches(bool check) { check_launches = check; }

void ServeLauncher(int argc, char** argv) {
  static absl::NoDestructor<Bridge> bridge;
  linked_test_bridge = bridge.get();
  if (linked_init_launcher == nullptr) return;
  // A program with the launcher may fork workers at any time. Search for their
  // mocks now, while no other thread can disturb the search.
  CanVerifyLiveMocks();
  linked_init_launcher(argc, argv);
}

}  // namespace lockstep::internal::inline rank
