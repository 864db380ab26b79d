#include "lockstep/internal/stacks/stack_text.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace lockstep::internal::inline stacks {
namespace {

constexpr size_t kMaxLines = 40;

bool IsHarness(const Frame& frame) {
  return frame.function.starts_with("lockstep::internal::") ||
         frame.function.starts_with("absl::");
}

// Returns whether the frame is Lockstep's function `name`, in any library.
bool IsInternal(const Frame& frame, std::string_view name) {
  return frame.function.starts_with("lockstep::internal::") &&
         frame.function.ends_with(name);
}

absl::Span<const Frame> Trim(absl::Span<const Frame> frames) {
  const auto machinery = std::ranges::find_if(frames, [](const Frame& frame) {
    return frame.function == "__cxa_throw" ||
           frame.function == "__cxa_rethrow" ||
           frame.function == "std::rethrow_exception" ||
           IsInternal(frame, "::Barrier") ||
           IsInternal(frame, "::Injector::Reach");
  });
  if (machinery != frames.end()) {
    frames.remove_prefix(machinery - frames.begin() + 1);
  }
  const auto exit = std::ranges::find(frames, "exit", &Frame::function);
  if (exit != frames.end() && IsHarness(frames.front())) {
    frames.remove_prefix(exit - frames.begin());
  }

  const auto step = std::ranges::find_if(frames, [](const Frame& frame) {
    return IsInternal(frame, "::RunStep") || IsInternal(frame, "::RunWorker");
  });
  if (step == frames.end()) return frames;
  frames = frames.first(step - frames.begin());
  // Lockstep calls the user's code through std::function and its like.
  while (frames.size() > 1 && (IsHarness(frames.back()) ||
                               frames.back().function.starts_with("std::"))) {
    frames.remove_suffix(1);
  }
  return frames;
}

bool HasLine(const Frame& frame) {
  return !absl::StrContains(frame.location, "+0x");
}

bool IsLibrary(const Frame& frame) {
  const auto among = [](std::string_view text,
                        std::initializer_list<std::string_view> prefixes) {
    return std::ranges::any_of(prefixes, [&](std::string_view each) {
      return text.starts_with(each);
    });
  };
  // Tests may be written in our namespace, so only the file shows that a frame
  // is ours.
  const bool in_our_file =
      frame.function.starts_with("lockstep::") &&
      (absl::StrContains(frame.location, "/framework/") ||
       absl::StrContains(frame.location, "include/lockstep/"));
  return IsHarness(frame) || in_our_file ||
         among(frame.function, {"c10::", "c10d::", "at::", "torch::", "std::",
                                "__gnu_cxx::", "__gthread_", "testing::"}) ||
         (!HasLine(frame) &&
          (frame.function.empty() || frame.function.starts_with("lockstep::") ||
           among(frame.location,
                 {"libtorch", "libc10", "libc.", "libstdc++"})));
}

}  // namespace

Frame CallerIn(absl::Span<const Frame> frames) {
  const auto first = std::ranges::find_if_not(frames, IsLibrary);
  if (first == frames.end()) return {};
  Frame caller = *first;
  absl::StrReplaceAll({{"(anonymous namespace)::", ""}}, &caller.function);
  // Many programs make all their calls through one helper.
  const auto outer = std::find_if(
      first + 1, frames.end(),
      [](const Frame& frame) { return !IsLibrary(frame) && HasLine(frame); });
  if (outer != frames.end()) {
    caller.location = absl::StrCat(HasLine(caller) ? caller.location + " " : "",
                                   "from ", outer->location);
  }
  return caller;
}

std::string StackText(absl::Span<const Frame> frames) {
  frames = Trim(frames);
  std::vector<std::string> lines;
  for (size_t i = 0; i < frames.size();) {
    const Frame& frame = frames[i];
    size_t count = 1;
    while (i + count < frames.size() && frames[i + count] == frame) ++count;
    lines.push_back(absl::StrCat(
        "#", i, " ", frame.function, frame.function.empty() ? "" : "  ",
        frame.location, count > 1 ? absl::StrCat(" (", count, " times)") : "",
        "\n"));
    i += count;
  }
  if (lines.size() > kMaxLines) {
    const auto gap =
        lines.erase(lines.begin() + kMaxLines / 2, lines.end() - kMaxLines / 2);
    lines.insert(gap, "...\n");
  }
  return absl::StrJoin(lines, "");
}

}  // namespace lockstep::internal::inline stacks
