#include "lockstep/harness/internal/common/call_rows.h"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "lockstep/internal/base/text.h"
#include "lockstep/internal/stacks/stack_text.h"

namespace lockstep::internal::inline harness {
namespace {

constexpr size_t kMaxLines = 24;
// A longer cell does not widen its column. It shifts only the rest of its line.
constexpr size_t kMaxWidth = 64;

// The cells are the ranks, the action, the arguments, the function and the
// location.
using Cells = std::array<std::string, 5>;

Cells CellsOf(const Row& row, const NamedStacks& stacks) {
  Cells cells = {"", row.action, row.arguments};
  if (const auto frames = stacks.frames.find(row.raw_stack);
      frames != stacks.frames.end()) {
    const Frame caller = CallerIn(frames->second);
    if (!caller.function.empty()) cells[3] = "in " + caller.function;
    cells[4] = caller.location;
  }
  for (std::string& cell : cells) absl::StrReplaceAll({{"\n", "\\n"}}, &cell);
  return cells;
}

}  // namespace

std::string FormatCallRows(const std::vector<Row>& rows,
                           const NamedStacks& stacks) {
  std::vector<Cells> lines;
  std::map<Cells, std::vector<int>> ranks;
  for (const Row& row : rows) {
    const auto [entry, is_new] = ranks.try_emplace(CellsOf(row, stacks));
    if (is_new) lines.push_back(entry->first);
    entry->second.push_back(row.rank);
  }
  lines.resize(std::min(lines.size(), kMaxLines));

  bool plural = false;
  for (Cells& line : lines) {
    line[0] = NameRanks(ranks[line]);
    plural = plural || line[0].starts_with("ranks");
  }
  std::array<size_t, Cells().size()> widths = {};
  for (Cells& line : lines) {
    if (plural) absl::StrReplaceAll({{"rank ", "rank  "}}, &line[0]);
    for (size_t i = 0; i < line.size(); ++i) {
      if (line[i].size() > kMaxWidth) continue;
      widths[i] = std::max(widths[i], line[i].size());
    }
  }
  std::string text;
  for (Cells& line : lines) {
    for (size_t i = 0; i < line.size(); ++i) {
      line[i].resize(std::max(line[i].size(), widths[i]), ' ');
      if (!line[i].empty()) absl::StrAppend(&text, line[i], "  ");
    }
    absl::StripTrailingAsciiWhitespace(&text);
    text += '\n';
  }
  if (ranks.size() > kMaxLines) {
    absl::StrAppend(&text, "and ", ranks.size() - kMaxLines,
                    " more lines (at most ", kMaxLines, " are shown)\n");
  }
  return text;
}

}  // namespace lockstep::internal::inline harness
