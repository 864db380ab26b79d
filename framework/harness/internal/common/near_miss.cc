#include "lockstep/harness/internal/common/near_miss.h"

#include <algorithm>
#include <cstddef>

#include "absl/strings/ascii.h"

namespace lockstep::internal::inline harness {
namespace {

// A name is long from this many letters on, as LOCKSTEP_REQUIRE is. Two typos
// turn a shorter one into another word too easily, such as LOCKSTEP_LIST into
// LOCKSTEP_HOST.
constexpr size_t kLongName = 15;

std::string LettersAndDigits(std::string_view text) {
  std::string kept = absl::AsciiStrToLower(text);
  std::erase_if(kept, [](char c) { return !absl::ascii_isalnum(c); });
  return kept;
}

// Whether the texts differ by at most so many typos.
// NOLINTNEXTLINE(misc-no-recursion): it is only as deep as `typos`.
bool IsWithin(int typos, std::string_view a, std::string_view b) {
  const auto same = std::ranges::mismatch(a, b).in1 - a.begin();
  a.remove_prefix(same);
  b.remove_prefix(same);
  if (a.empty() || b.empty()) return std::ssize(a) + std::ssize(b) <= typos;
  if (typos-- == 0) return false;
  const bool swapped =
      a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return IsWithin(typos, a.substr(1), b) || IsWithin(typos, a, b.substr(1)) ||
         IsWithin(typos, a.substr(1), b.substr(1)) ||
         (swapped && IsWithin(typos, a.substr(2), b.substr(2)));
}

}  // namespace

std::optional<std::string> LikelyName(std::string_view typed,
                                      const std::vector<std::string>& names) {
  const std::string word = LettersAndDigits(typed);
  for (const int typos : {0, 1, 2}) {
    for (const std::string& name : names) {
      const std::string known = LettersAndDigits(name);
      if ((typos < 2 || known.size() >= kLongName) &&
          IsWithin(typos, word, known))
        return name;
    }
  }
  return std::nullopt;
}

}  // namespace lockstep::internal::inline harness
