#include "lockstep/harness/internal/supervisor/verdict/expected_failure.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep::internal::inline verdict {

std::string UnmetExpectation(const ExpectedFailure& expected,
                             const Verdict& verdict, std::string_view report) {
  const std::string wanted = absl::StrCat(
      "the test was to fail with ",
      absl::StrJoin(expected.kinds, " or ", [](std::string* out, Kind kind) {
        *out += KindName(kind);
      }));
  if (verdict.causes.empty()) return wanted + ", but it passed";
  for (const Cause& cause : verdict.causes) {
    if (std::ranges::count(expected.kinds, cause.kind) == 0) {
      return absl::StrCat(wanted, ", but it failed with ",
                          KindName(cause.kind));
    }
  }
  if (!verdict.unmet_plans.empty()) {
    return wanted + ", and did, but not all that it planned has happened";
  }
  for (const std::string& text : expected.texts) {
    if (!absl::StrContains(report, text)) {
      return absl::StrCat(wanted, ", and did, but its report lacks \"", text,
                          "\"");
    }
  }
  return "";
}

bool NeedsTheChecker(const ExpectedFailure& expected) {
  return std::ranges::all_of(expected.kinds, IsCheckerKind);
}

}  // namespace lockstep::internal::inline verdict
