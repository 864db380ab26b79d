#include "lockstep/harness/internal/supervisor/skips.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lockstep/harness/internal/gtest/gtest_internals.h"
#include "lockstep/harness/internal/supervisor/report_error.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline supervisor {
namespace {

constexpr size_t kNamesShown = 3;
constexpr size_t kMaxReasonBytes = 500;

std::string ReasonIn(const testing::TestResult& result) {
  for (int i = 0; i < result.total_part_count(); ++i) {
    const testing::TestPartResult& part = result.GetTestPartResult(i);
    const std::string_view text = absl::StripAsciiWhitespace(part.message());
    if (part.skipped() && !text.empty())
      return Printable(CutMiddle(text, kMaxReasonBytes));
  }
  return "no reason was given";
}

}  // namespace

std::string Skips::NoteRequirements(const testing::TestInfo& test,
                                    const std::vector<Judgement>& judgements) {
  std::vector<std::string> reasons;
  for (const Judgement& each : judgements) {
    if (!each.lack) continue;
    lacking_[&test].push_back(each.demand);
    if (std::ranges::count(reasons, *each.lack) == 0)
      reasons.push_back(*each.lack);
  }
  return Printable(absl::StrJoin(reasons, "; "));
}

void Skips::Review(const testing::TestInfo& test, const Selection& required) {
  if (!test.result()->Skipped()) return;
  if (GTEST_FLAG_GET(fail_fast) && testing::UnitTest::GetInstance()->Failed()) {
    tests_by_reason_["an earlier test failed, under --gtest_fail_fast"].insert(
        FullName(test));
    return;
  }
  const std::string reason = ReasonIn(*test.result());
  if (!required.empty() &&
      required.Covers(LacksRequirement(test) ? lacking_.at(&test)
                                             : std::vector<Demand>())) {
    DropSkips(test);
    ReportError(&test,
                absl::StrCat("the test skipped, which --lockstep_require=",
                             required.text(), " forbids: ", reason));
  } else {
    tests_by_reason_[reason].insert(FullName(test));
  }
}

std::string Skips::Summary() const {
  std::string text;
  for (const auto& [reason, tests] : tests_by_reason_) {
    std::vector<std::string> names(tests.begin(), tests.end());
    if (names.size() > kNamesShown) {
      names.resize(kNamesShown);
      names.push_back(
          absl::StrCat("and ", tests.size() - kNamesShown, " more"));
    }
    absl::StrAppend(
        &text, "  ", tests.size(), tests.size() == 1 ? " test: " : " tests: ",
        absl::StripLeadingAsciiWhitespace(PrefixLines(reason, "    ")), "    ",
        Printable(absl::StrJoin(names, ", ")), "\n");
  }
  return text.empty() ? "" : "\nSkipped, by reason:\n" + text;
}

}  // namespace lockstep::internal::inline supervisor
