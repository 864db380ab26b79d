// Helpers that format, escape and compare text.

#ifndef LOCKSTEP_INTERNAL_BASE_TEXT_H_
#define LOCKSTEP_INTERNAL_BASE_TEXT_H_

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::internal::inline base {

// Returns "rank 1" or "ranks 0,2-3". Order and duplicates in `ranks` do not
// matter.
std::string NameRanks(const std::vector<int>& ranks);

// If `link` is "in", returns "rank 0 in <one key> and ranks 1-2 in <another>".
std::string NameRanksByKey(const std::map<std::string, std::vector<int>>& ranks,
                           std::string_view link);

// Escapes as \xNN each byte that is not valid UTF-8, or that XML or a terminal
// would not accept as text.
std::string Printable(std::string_view bytes);

// Shortens a text that is longer than `limit` by replacing its middle with a
// note on how much was cut. The note does not count toward the limit.
std::string CutMiddle(std::string_view text, size_t limit);

// Puts `prefix` before each line, and ends the last line with a newline.
std::string PrefixLines(std::string_view text, std::string_view prefix);

// Whether `text` looks like an error from Gloo, TCPStore, NCCL or the kernel
// about a lost peer.
bool MentionsLostConnection(std::string_view text);

// Whether `text` looks like a backend's error about a timeout.
bool MentionsTimeout(std::string_view text);

// Returns `name` in lower case and without whitespace, hyphens or underscores,
// so that names can be compared however a user has typed them.
std::string NormalizeName(std::string_view name);

// Quotes `word`, if necessary, so that a POSIX shell reads it as one word.
std::string ShellQuote(std::string_view word);

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_TEXT_H_
