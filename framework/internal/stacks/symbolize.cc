#include "lockstep/internal/stacks/symbolize.h"

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cpptrace/basic.hpp"
#include "cpptrace/utils.hpp"
#include "lockstep/internal/base/bytes.h"
#include "lockstep/internal/stacks/elf_symbols.h"

namespace lockstep::internal::inline stacks {
namespace {

// A file's path and an address in it.
using Place = std::pair<std::string, uint64_t>;

std::vector<Place> Parse(std::string_view raw_stack) {
  std::vector<Place> places;
  for (const std::string_view line : absl::StrSplit(raw_stack, '\n')) {
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(line, absl::MaxSplits(' ', 1));
    uint64_t address;
    if (absl::SimpleHexAtoi(parts.first, &address)) {
      places.emplace_back(parts.second, address);
    }
  }
  return places;
}

// The line tables of these libraries are slow to read, and the user's bug is
// not in them.
bool IsRuntimeLibrary(std::string_view file_name) {
  return file_name.starts_with("libstdc++.") ||
         file_name.starts_with("libgcc_s.") || file_name.starts_with("libc.");
}

// Turns a path that the compiler recorded into one within the workspace.
std::string_view WorkspacePath(std::string_view path) {
  constexpr std::string_view kRoot = "/execroot/";
  if (const size_t root = path.rfind(kRoot); root != std::string_view::npos) {
    path.remove_prefix(path.find('/', root + kRoot.size()) + 1);
  }
  path = absl::StripPrefix(path, "/proc/self/cwd/");
  return absl::StripPrefix(path, "./");
}

// Returns one line for each place: "file:line", or an empty one.
std::string FindLines(const std::vector<Place>& places) {
  cpptrace::object_trace trace;
  for (const auto& [file, address] : places) {
    trace.frames.push_back({address, address, file});
  }
  std::string lines;
  for (const cpptrace::stacktrace_frame& frame : trace.resolve()) {
    // The frame after the inlined ones is the function that has the symbol.
    if (frame.is_inline) continue;
    if (frame.line.has_value()) {
      absl::StrAppend(&lines, WorkspacePath(frame.filename), ":",
                      frame.line.value());
    }
    lines += '\n';
  }
  return lines;
}

// Adds source lines to `frames`. Returns why that failed, or "" on success.
std::string AddLines(const std::vector<Place>& places, absl::Duration limit,
                     std::map<Place, Frame>& frames) {
  if (places.empty()) return "";
  const absl::StatusOr<std::string> text =
      RunInChild([&] { return FindLines(places); }, limit);
  if (!text.ok()) {
    return absl::StrCat("no source lines: reading them ",
                        text.status().message());
  }
  const std::vector<std::string> lines = absl::StrSplit(*text, '\n');
  for (size_t i = 0; i < places.size() && i < lines.size(); ++i) {
    if (!lines[i].empty()) frames[places[i]].location = lines[i];
  }
  return "";
}

}  // namespace

NamedStacks Symbolize(const std::set<std::string>& raw_stacks,
                      absl::Duration limit) {
  std::map<std::string, std::set<uint64_t>> addresses_by_file;
  for (const std::string& raw_stack : raw_stacks) {
    for (const auto& [file, address] : Parse(raw_stack)) {
      addresses_by_file[file].insert(address);
    }
  }

  std::map<Place, Frame> frames;
  std::vector<Place> with_lines;
  for (const auto& [file, addresses] : addresses_by_file) {
    ElfSymbols symbols = FindElfSymbols(file, addresses);
    const std::string name = std::filesystem::path(file).filename();
    for (const uint64_t address : addresses) {
      frames[{file, address}] = {
          .function = cpptrace::prune_symbol(
              cpptrace::demangle(symbols.mangled_names[address])),
          .location = absl::StrCat(name, "+0x", absl::Hex(address))};
      if (symbols.has_line_table && !IsRuntimeLibrary(name)) {
        with_lines.emplace_back(file, address);
      }
    }
  }

  NamedStacks named{.problem = AddLines(with_lines, limit, frames)};
  for (const std::string& raw_stack : raw_stacks) {
    std::vector<Frame>& stack = named.frames[raw_stack];
    for (const Place& place : Parse(raw_stack)) stack.push_back(frames[place]);
  }
  return named;
}

EarlySymbolizer::EarlySymbolizer(const std::set<std::string>& raw_stacks,
                                 absl::Duration limit)
    : limit_(limit),
      child_([&] { return ToBytes(Symbolize(raw_stacks, limit)); }) {}

NamedStacks EarlySymbolizer::Finish(std::set<std::string> raw_stacks) {
  // The child reads the symbol tables before its own limit begins.
  NamedStacks early =
      FromBytes<NamedStacks>(child_.Finish(2 * limit_).value_or(""))
          .value_or(NamedStacks());
  // The child had to share the cores with the ranks.
  if (!early.problem.empty()) early = {};
  for (const auto& [raw_stack, frames] : early.frames)
    raw_stacks.erase(raw_stack);
  NamedStacks named = Symbolize(raw_stacks, limit_);
  named.frames.merge(early.frames);
  return named;
}

}  // namespace lockstep::internal::inline stacks
