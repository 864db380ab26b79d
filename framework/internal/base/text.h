// Turns ranks' numbers and bytes into text fit for a report.

#ifndef LOCKSTEP_INTERNAL_BASE_TEXT_H_
#define LOCKSTEP_INTERNAL_BASE_TEXT_H_

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::internal::inline base {

// "rank 1", "ranks 0,2-3". The order and repeats in `ranks` do not matter.
std::string NameRanks(const std::vector<int>& ranks);

// With the `link` "in": "rank 0 in <one key> and ranks 1-2 in <another>".
std::string NameRanksByKey(const std::map<std::string, std::vector<int>>& ranks,
                           std::string_view link);

// Writes as \xNN each byte that is not UTF-8, or that XML or a terminal would
// not take as text.
std::string Printable(std::string_view bytes);

// Keeps both ends of a text that is longer than `limit`, and says how much is
// missing between them. That note is not counted.
std::string CutMiddle(std::string_view text, size_t limit);

// Puts `prefix` before each line, and ends the last one.
std::string PrefixLines(std::string_view text, std::string_view prefix);

// Whether `text` is how Gloo, TCPStore, NCCL or the kernel say that a peer went
// away.
bool TellsOfLostConnection(std::string_view text);

// Whether it reads like a backend's error about a timeout.
bool TellsOfTimeout(std::string_view text);

// Makes one word for a POSIX shell.
std::string ShellQuote(std::string_view word);

}  // namespace lockstep::internal::inline base

#endif  // LOCKSTEP_INTERNAL_BASE_TEXT_H_
