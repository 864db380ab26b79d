#include "lockstep/harness/internal/rank/finding_message.h"

#include <map>
#include <mutex>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/monitor/child_messages.h"

namespace lockstep::internal::inline rank {

namespace {

struct PendingFindings {
  std::mutex mutex;
  std::map<std::string, Finding> by_first_line;
};

PendingFindings& Pending() {
  static absl::NoDestructor<PendingFindings> pending;
  return *pending;
}

}  // namespace

std::string FailureMessageFor(const Finding& finding) {
  const std::string sentence =
      absl::StrReplaceAll(finding.sentence, {{"\n", "\\n"}});
  const std::string first_line =
      absl::StrCat("[lockstep] ", KindName(finding.kind), ": ", sentence);
  const std::scoped_lock lock(Pending().mutex);
  Pending().by_first_line[first_line] = {
      .kind = finding.kind,
      .sentence = CutMiddle(sentence, kMaxTextBytes / 2),
      .whole_sentence = true};
  return absl::StrCat(first_line, finding.details.empty() ? "" : "\n",
                      absl::StripTrailingAsciiWhitespace(finding.details));
}

Finding FindingFor(std::string_view message) {
  const std::pair<std::string, std::string_view> parts =
      absl::StrSplit(message, absl::MaxSplits('\n', 1));
  const std::scoped_lock lock(Pending().mutex);
  const auto pending = Pending().by_first_line.find(parts.first);
  if (pending == Pending().by_first_line.end()) {
    return {Kind::kAssertion, "failed", CutMiddle(message, kMaxTextBytes)};
  }
  // The entry stays, because another thread may be about to fail in the same
  // way.
  Finding finding = pending->second;
  finding.details = CutMiddle(parts.second, kMaxTextBytes);
  return finding;
}

}  // namespace lockstep::internal::inline rank
