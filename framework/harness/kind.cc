#include "lockstep/harness/kind.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lockstep::internal {
namespace {

std::string Heading(Kind kind) {
  return absl::StrCat("[lockstep] ", KindName(kind), ": ");
}

}  // namespace

std::string_view KindName(Kind kind) {
  switch (kind) {
    case Kind::kAssertion:
      return "assertion";
    case Kind::kException:
      return "exception";
    case Kind::kCrash:
      return "crash";
    case Kind::kEarlyExit:
      return "early-exit";
    case Kind::kTimeout:
      return "timeout";
    case Kind::kSkipMismatch:
      return "skip-mismatch";
    case Kind::kReplicaDrift:
      return "replica-drift";
    case Kind::kParity:
      return "parity";
    case Kind::kError:
      break;
  }
  return "error";
}

std::string ToMessage(const Finding& finding) {
  return absl::StrCat(Heading(finding.kind),
                      absl::StrReplaceAll(finding.sentence, {{"\n", "\\n"}}),
                      finding.details.empty() ? "" : "\n",
                      absl::StripTrailingAsciiWhitespace(finding.details));
}

std::optional<Finding> ParseFinding(std::string_view message) {
  for (const Kind kind :
       {Kind::kAssertion, Kind::kReplicaDrift, Kind::kParity, Kind::kError}) {
    if (!absl::ConsumePrefix(&message, Heading(kind))) continue;
    std::pair<std::string, std::string> parts =
        absl::StrSplit(message, absl::MaxSplits('\n', 1));
    return Finding{kind, std::move(parts.first), std::move(parts.second)};
  }
  return std::nullopt;
}

}  // namespace lockstep::internal
