// What sanitizers and coverage need of a process whose end is ours to make.
// Without them, nothing here does anything.

#ifndef LOCKSTEP_INTERNAL_STACKS_SANITIZER_HOOKS_H_
#define LOCKSTEP_INTERNAL_STACKS_SANITIZER_HOOKS_H_

#include <array>
#include <string_view>

namespace lockstep::internal::inline stacks {

// From now on, a sanitizer that ends the process first calls `last_act`.
void BeforeDeathBySanitizer(void (*last_act)());

using SummaryBuffer = std::array<char, 512>;

// The summary of the first report that a sanitizer has printed since the last
// call, in `buffer`, or an empty text. Safe in a signal handler.
std::string_view TakeSanitizerReport(SummaryBuffer& buffer);

// Lets LeakSanitizer report now, as it would in a complete exit().
bool CanCheckForMemoryLeaks();
void CheckForMemoryLeaks();

// Saves the counts of the lines that ran, as a complete exit() would.
void SaveCoverage();

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_SANITIZER_HOOKS_H_
