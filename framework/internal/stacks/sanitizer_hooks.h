// Supports sanitizers and coverage in a process that Lockstep ends without a
// normal exit(). In a build without them, these functions do nothing.

#ifndef LOCKSTEP_INTERNAL_STACKS_SANITIZER_HOOKS_H_
#define LOCKSTEP_INTERNAL_STACKS_SANITIZER_HOOKS_H_

#include <array>
#include <string_view>

namespace lockstep::internal::inline stacks {

// From now on, a sanitizer that ends the process first calls `callback`.
void BeforeDeathBySanitizer(void (*callback)());

using SummaryBuffer = std::array<char, 512>;

// Copies into `buffer` and returns the summary of the first sanitizer report
// since the last call. Returns "" if there was none. It is safe in a signal
// handler.
std::string_view TakeSanitizerReport(SummaryBuffer& buffer);

// CheckForMemoryLeaks() runs LeakSanitizer's check now, as a normal exit()
// would.
bool CanCheckForMemoryLeaks();
void CheckForMemoryLeaks();

// Writes the coverage counters, as a normal exit() would.
void SaveCoverage();

}  // namespace lockstep::internal::inline stacks

#endif  // LOCKSTEP_INTERNAL_STACKS_SANITIZER_HOOKS_H_
