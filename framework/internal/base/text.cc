#include "lockstep/internal/base/text.h"

#include <algorithm>
#include <cstdint>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lockstep::internal::inline base {
namespace {

// Returns the length of the first character of `bytes`, or 0 if it is not
// printable.
size_t PrintableLength(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) {
    return absl::ascii_isprint(lead) || lead == '\n' || lead == '\t' ? 1 : 0;
  }
  const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc0 || lead > 0xf4 || bytes.size() < length) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (const char byte : bytes.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3f);
  }
  // The lowest valid code for each length. Lower ones are control characters or
  // overlong encodings.
  constexpr uint32_t kLeast[] = {0, 0, 0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  const bool valid = code >= kLeast[length] && code <= 0x10ffff && !surrogate &&
                     code != 0xfffe && code != 0xffff;
  return valid ? length : 0;
}

}  // namespace

std::string NameRanks(const std::vector<int>& ranks) {
  const std::set<int> sorted(ranks.begin(), ranks.end());
  std::string text = sorted.size() == 1 ? "rank" : "ranks";
  const char* separator = " ";
  for (const int rank : sorted) {
    if (!sorted.contains(rank - 1)) {
      absl::StrAppend(&text, separator, rank);
      separator = ",";
    } else if (!sorted.contains(rank + 1)) {
      absl::StrAppend(&text, "-", rank);
    }
  }
  return text;
}

std::string NameRanksByKey(const std::map<std::string, std::vector<int>>& ranks,
                           std::string_view link) {
  return absl::StrJoin(ranks, " and ",
                       [&](std::string* out, const auto& entry) {
                         absl::StrAppend(out, NameRanks(entry.second), " ",
                                         link, " ", entry.first);
                       });
}

std::string Printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    if (bytes.starts_with("\r\n")) bytes.remove_prefix(1);
    const size_t length = PrintableLength(bytes);
    if (length == 0) {
      absl::StrAppendFormat(&text, "\\x%02x", static_cast<uint8_t>(bytes[0]));
    }
    text += bytes.substr(0, length);
    bytes.remove_prefix(std::max<size_t>(length, 1));
  }
  return text;
}

std::string CutMiddle(std::string_view text, size_t limit) {
  if (text.size() <= limit) return std::string(text);
  const size_t end = limit / 2;
  return absl::StrCat(text.substr(0, end), "\n[", text.size() - 2 * end,
                      " bytes cut: the limit is ", limit, "]\n",
                      text.substr(text.size() - end));
}

std::string PrefixLines(std::string_view text, std::string_view prefix) {
  std::string result;
  if (text.empty()) return result;
  for (const std::string_view line :
       absl::StrSplit(absl::StripSuffix(text, "\n"), '\n')) {
    absl::StrAppend(&result, prefix, line, "\n");
  }
  return result;
}

bool MentionsTimeout(std::string_view text) {
  return absl::StrContainsIgnoreCase(text, "timed out") ||
         absl::StrContainsIgnoreCase(text, "timeout");
}

bool MentionsLostConnection(std::string_view text) {
  constexpr std::string_view kPhrases[] = {
      "connection closed by",
      "connection reset by peer",
      "connection was likely closed",
      "broken pipe",
      "socket closed",
      "socket unexpectedly closed",
      "connection refused",
      "remote process exited",
  };
  return std::ranges::any_of(kPhrases, [&](std::string_view phrase) {
    return absl::StrContainsIgnoreCase(text, phrase);
  });
}

std::string NormalizeName(std::string_view name) {
  std::string normal = absl::AsciiStrToLower(name);
  std::erase_if(normal, [](char c) {
    return absl::ascii_isspace(c) || c == '-' || c == '_';
  });
  return normal;
}

std::string ShellQuote(std::string_view word) {
  const bool plain = !word.empty() && std::ranges::all_of(word, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_-./:=@+,", c);
  });
  if (plain) return std::string(word);
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

}  // namespace lockstep::internal::inline base
