#include "lockstep/cluster/internal/host_list.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace lockstep::internal::inline cluster {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kLongestName = 255;

absl::Status Malformed(std::string_view part, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(
      "\"", absl::CEscape(part.substr(0, kLongestName)), "\" ", problem));
}

absl::Status TooMany() {
  return absl::InvalidArgumentError(
      absl::StrCat("it has more than ", kMaxHosts, " hosts"));
}

bool ReadDigits(std::string_view text, uint32_t& number) {
  return text.size() <= kLongestName &&
         std::ranges::all_of(text, absl::ascii_isdigit) &&
         absl::SimpleAtoi(text, &number);
}

// Expands the text between a pair of brackets, such as "01-02,07".
absl::StatusOr<Names> ExpandRanges(std::string_view ranges) {
  Names numbers;
  for (const std::string_view range : absl::StrSplit(ranges, ',')) {
    const size_t dash = range.find('-');
    const std::string_view low =
        absl::StripAsciiWhitespace(range.substr(0, dash));
    const std::string_view high =
        dash == std::string_view::npos
            ? low
            : absl::StripAsciiWhitespace(range.substr(dash + 1));
    uint32_t first;
    uint32_t last;
    if (!ReadDigits(low, first) || !ReadDigits(high, last)) {
      return Malformed(range, "is neither a number nor a range such as 01-04");
    }
    if (first > last) return Malformed(range, "runs backwards");
    if (numbers.size() + (last - first) >= kMaxHosts) return TooMany();
    for (uint64_t number = first; number <= last; ++number) {
      numbers.push_back(
          absl::StrFormat("%0*d", static_cast<int>(low.size()), number));
    }
  }
  return numbers;
}

// Removes the first part from `rest` and expands it. A part is a pair of
// brackets with its contents, or the text up to the next bracket.
absl::StatusOr<Names> TakePart(std::string_view& rest) {
  const bool bracket = rest.starts_with('[');
  const size_t end = rest.find(bracket ? ']' : '[');
  if (bracket && end == std::string_view::npos) {
    return Malformed(rest, "lacks its closing bracket");
  }
  const std::string_view part = rest.substr(0, bracket ? end + 1 : end);
  rest.remove_prefix(part.size());
  if (bracket) return ExpandRanges(part.substr(1, part.size() - 2));
  const bool valid = std::ranges::all_of(part, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("-._", c);
  });
  if (!valid) return Malformed(part, "cannot be part of a host's name");
  return Names{std::string(part)};
}

absl::StatusOr<Names> ExpandName(std::string_view pattern) {
  Names names = {""};
  for (std::string_view rest = pattern; !rest.empty();) {
    const absl::StatusOr<Names> endings = TakePart(rest);
    if (!endings.ok()) return endings.status();
    if (names.size() * endings->size() > kMaxHosts) return TooMany();
    Names longer;
    for (const std::string& name : names) {
      for (const std::string& ending : *endings) {
        if (name.size() + ending.size() > kLongestName) {
          return Malformed(pattern, "is too long for a host's name");
        }
        longer.push_back(name + ending);
      }
    }
    names = std::move(longer);
  }
  return names;
}

// Returns where the first name ends: at a comma or a space outside brackets.
size_t EndOfName(std::string_view list) {
  bool inside = false;
  for (size_t i = 0; i < list.size(); ++i) {
    if (!inside && (list[i] == ',' || absl::ascii_isspace(list[i]))) return i;
    inside = list[i] == '[' || (inside && list[i] != ']');
  }
  return list.size();
}

}  // namespace

absl::StatusOr<Names> ExpandHostList(std::string_view list) {
  Names hosts;
  while (!list.empty()) {
    const size_t end = EndOfName(list);
    if (end > 0) {
      const absl::StatusOr<Names> names = ExpandName(list.substr(0, end));
      if (!names.ok()) return names.status();
      hosts.insert(hosts.end(), names->begin(), names->end());
      if (hosts.size() > kMaxHosts) return TooMany();
    }
    list.remove_prefix(std::max<size_t>(end, 1));
  }
  if (hosts.empty()) return absl::InvalidArgumentError("it names no host");
  return hosts;
}

}  // namespace lockstep::internal::inline cluster
