#include "lockstep/harness/internal/supervisor/report/report.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "lockstep/harness/internal/common/call_rows.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/stacks/stack_text.h"

namespace lockstep::internal::inline report {
namespace {

constexpr size_t kMaxCauses = 50;
constexpr size_t kMaxDetails = 16;
constexpr size_t kMaxOutputs = 8;

template <typename T>
absl::Span<const T> First(size_t count, const std::vector<T>& all) {
  return absl::MakeSpan(all).subspan(0, count);
}

std::string Label(const Detail& detail) {
  const size_t distinct =
      std::set(detail.ranks.begin(), detail.ranks.end()).size();
  if (distinct == detail.ranks.size()) return NameRanks(detail.ranks);
  return absl::StrCat(NameRanks(detail.ranks), ", ", detail.ranks.size(),
                      " times");
}

std::string StackLines(const Detail& detail, const NamedStacks& stacks) {
  if (!detail.why_no_stack.empty()) {
    return absl::StrCat("no stack: ", detail.why_no_stack, "\n");
  }
  const auto frames = stacks.frames.find(detail.raw_stack);
  return frames == stacks.frames.end() ? "" : StackText(frames->second);
}

std::string LabelledDetails(const std::vector<Detail>& details,
                            const NamedStacks& stacks) {
  std::string text;
  for (const Detail& detail : First(kMaxDetails, details)) {
    const bool one_line = detail.text.find('\n') == std::string::npos;
    absl::StrAppend(&text, "  ", Label(detail), ":",
                    one_line && !detail.text.empty()
                        ? absl::StrCat(" ", detail.text, "\n")
                        : "\n" + PrefixLines(detail.text, "    "),
                    PrefixLines(StackLines(detail, stacks), "    "));
  }
  if (details.size() > kMaxDetails) {
    absl::StrAppend(&text, "  and ", details.size() - kMaxDetails,
                    " more like these (at most ", kMaxDetails, " are shown)\n");
  }
  return text;
}

std::string CauseText(const Cause& cause, const NamedStacks& stacks) {
  std::string text =
      absl::StrCat("[lockstep] ", KindName(cause.kind), ": ", cause.sentence);
  if (!cause.rows.empty() || !cause.notes.empty()) {
    return absl::StrCat(text, "\n",
                        PrefixLines(FormatCallRows(cause.rows, stacks), "  "),
                        PrefixLines(absl::StrJoin(cause.notes, "\n"), "  "));
  }
  if (cause.details.size() != 1) {
    return absl::StrCat(text, "\n", LabelledDetails(cause.details, stacks));
  }
  const Detail& detail = cause.details.front();
  if (Label(detail) != NameRanks(detail.ranks)) {
    absl::StrAppend(&text, " (", detail.ranks.size(), " times)");
  }
  // A timeout's sentence already says where the ranks were, unless at a
  // barrier.
  const bool said = cause.sentence.ends_with(detail.text);
  return absl::StrCat(text, "\n", said ? "" : PrefixLines(detail.text, "  "),
                      PrefixLines(StackLines(detail, stacks), "    "));
}

// Ranks with a cause come first, as only a few outputs are shown.
std::vector<int> RanksByInterest(const Verdict& verdict, size_t world_size) {
  std::vector<int> ranks;
  std::set<int> seen;
  const auto add = [&](int rank) {
    if (static_cast<size_t>(rank) < world_size && seen.insert(rank).second) {
      ranks.push_back(rank);
    }
  };
  for (const Cause& cause : verdict.causes) {
    for (const Detail& detail : cause.details) {
      std::ranges::for_each(detail.ranks, add);
    }
  }
  for (size_t rank = 0; rank < world_size; ++rank) add(static_cast<int>(rank));
  return ranks;
}

std::string OutputsText(const Verdict& verdict,
                        const std::vector<OutputExcerpt>& outputs) {
  std::string text;
  std::vector<int> left_out;
  size_t shown = 0;
  for (const int rank : RanksByInterest(verdict, outputs.size())) {
    const OutputExcerpt& output = outputs[rank];
    if (output.text.empty() && output.note.empty()) continue;
    if (++shown > kMaxOutputs) {
      left_out.push_back(rank);
      continue;
    }
    absl::StrAppend(
        &text, "  output of rank ", rank,
        output.note.empty() ? "" : absl::StrCat(" (", output.note, ")"), ":\n",
        PrefixLines(output.text, absl::StrCat("    [rank ", rank, "] ")));
  }
  if (!left_out.empty()) {
    absl::StrAppend(&text, "  output of ", NameRanks(left_out),
                    ": not shown (at most ", kMaxOutputs, " ranks' is)\n");
  }
  return text;
}

std::string Closing(const Verdict& verdict, const ReportContext& context) {
  std::string text;
  if (verdict.causes.size() > kMaxCauses) {
    absl::StrAppend(&text, "  and ", verdict.causes.size() - kMaxCauses,
                    " more causes (at most ", kMaxCauses, " are shown)\n");
  }
  if (verdict.dropped_failures > 0) {
    absl::StrAppend(&text, "  ", verdict.dropped_failures,
                    " later failures were only counted (a rank's first ",
                    RankRecord::kMaxFailures, ", or 1 MiB, are kept)\n");
  }
  if (!verdict.consequences.empty()) {
    absl::StrAppend(
        &text, "  as a consequence:\n",
        PrefixLines(LabelledDetails(verdict.consequences, context.stacks),
                    "  "));
  }
  const auto add_table = [&](std::string_view title,
                             const std::vector<Row>& rows) {
    if (rows.empty()) return;
    absl::StrAppend(&text, "  ", title, ":\n",
                    PrefixLines(FormatCallRows(rows, context.stacks), "    "));
  };
  for (const auto* lines : {&verdict.injected, &verdict.unmet_plans}) {
    text += PrefixLines(absl::StrJoin(*lines, "\n"), "  ");
  }
  add_table("who waited for whom", verdict.waits);
  add_table("last calls", verdict.last_calls);
  // This is only a guess, so it comes after the notes, which may have the
  // cause. A parity check gives all ranks the same model and batch itself.
  const bool may_be_random =
      verdict.drew_unseeded &&
      std::ranges::count(verdict.causes, Kind::kParity, &Cause::kind) == 0;
  const std::string_view on_randomness =
      may_be_random
          ? "  ranks drew from unseeded generators, so their random numbers "
            "differ, as in production. If they must agree, broadcast them. "
            "SameSeed() is for test data, and would hide a missing broadcast\n"
          : "";
  return absl::StrCat(text, PrefixLines(context.stacks.problem, "  "),
                      OutputsText(verdict, context.outputs),
                      PrefixLines(absl::StrJoin(context.notes, "\n"), "  "),
                      on_randomness, PrefixLines(context.rerun, "  rerun: "));
}

}  // namespace

std::set<std::string> StacksOf(const Verdict& verdict) {
  std::set<std::string> stacks;
  const auto add = [&](const auto& details_or_rows) {
    for (const auto& each : details_or_rows) {
      if (!each.raw_stack.empty()) stacks.insert(each.raw_stack);
    }
  };
  for (const Cause& cause : First(kMaxCauses, verdict.causes)) {
    add(First(kMaxDetails, cause.details));
    add(cause.rows);
  }
  add(First(kMaxDetails, verdict.consequences));
  add(verdict.waits);
  add(verdict.last_calls);
  return stacks;
}

std::vector<ReportPart> WriteReport(const Verdict& verdict,
                                    const ReportContext& context) {
  std::vector<ReportPart> parts;
  for (const Cause& cause : First(kMaxCauses, verdict.causes)) {
    parts.push_back({.file = Printable(cause.file),
                     .line = cause.line,
                     .text = CauseText(cause, context.stacks)});
  }
  if (!context.unmet_expectation.empty()) {
    parts.push_back(
        {.text = CauseText({.sentence = context.unmet_expectation}, {})});
  }
  if (!parts.empty()) parts.back().text += Closing(verdict, context);
  for (ReportPart& part : parts) {
    part.text = Printable(absl::StripTrailingAsciiWhitespace(part.text));
  }
  return parts;
}

std::string RerunCommand(const RerunContext& launch, const std::string& test,
                         const std::vector<std::string>& flags) {
  const bool bazel = !launch.bazel_target.empty();
  std::vector<std::string> words =
      bazel
          ? std::vector<std::string>{"bazel", "test", launch.bazel_target,
                                     "--test_output=errors",
                                     "--test_filter=" + test}
          : std::vector<std::string>{launch.program, "--gtest_filter=" + test};
  // Without this flag a GPU test would skip, and Bazel would say that it
  // passed.
  if (bazel && launch.cuda) words.emplace_back("--config=cuda");
  const auto add = [&](const std::string& argument) {
    words.push_back(bazel ? "--test_arg=" + argument : argument);
  };
  std::ranges::for_each(flags, add);
  // Bazel passes the target's `args` again, before all others. A flag may come
  // twice, but a positional argument may not.
  const auto first = std::ranges::find_if(
      launch.own_arguments,
      [&](const std::string& word) { return !bazel || word.starts_with('-'); });
  std::for_each(first, launch.own_arguments.end(), add);
  return absl::StrJoin(words, " ", [](std::string* out, std::string_view word) {
    *out += ShellQuote(word);
  });
}

}  // namespace lockstep::internal::inline report
