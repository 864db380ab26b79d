#include "lockstep/harness/internal/common/finding.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lockstep::internal::inline harness {
namespace {

std::string Heading(Kind kind) {
  return absl::StrCat("[lockstep] ", KindName(kind), ": ");
}

}  // namespace

std::string ToMessage(const Finding& finding) {
  return absl::StrCat(Heading(finding.kind),
                      absl::StrReplaceAll(finding.sentence, {{"\n", "\\n"}}),
                      finding.details.empty() ? "" : "\n",
                      absl::StripTrailingAsciiWhitespace(finding.details));
}

std::optional<Finding> ParseFinding(std::string_view message) {
  for (int i = 0; i < kKindCount; ++i) {
    const auto kind = static_cast<Kind>(i);
    if (!absl::ConsumePrefix(&message, Heading(kind))) continue;
    std::pair<std::string, std::string> parts =
        absl::StrSplit(message, absl::MaxSplits('\n', 1));
    return Finding{kind, std::move(parts.first), std::move(parts.second)};
  }
  return std::nullopt;
}

}  // namespace lockstep::internal::inline harness
