#include "lockstep/internal/stacks/sanitizer_hooks.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
[[gnu::weak]] void __sanitizer_set_death_callback(void (*callback)());
[[gnu::weak]] int __lsan_do_recoverable_leak_check();
[[gnu::weak]] void __ubsan_get_current_report_data(
    const char** kind, const char** message, const char** file, unsigned* line,
    unsigned* column, char** address);
[[gnu::weak]] void __gcov_dump();
[[gnu::weak]] void __gcov_exit();
[[gnu::weak]] int __llvm_profile_write_file();
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

// This marks code that runs during a sanitizer's report, under its locks.
#define LOCKSTEP_UNINSTRUMENTED_ \
  __attribute__((no_sanitize("address", "thread", "undefined")))

namespace lockstep::internal::inline stacks {
namespace {

enum State : int { kEmpty, kBusy, kFull };

// This is accessed through built-ins, because std::atomic's methods would be
// instrumented.
int state = kEmpty;
volatile char summary[sizeof(SummaryBuffer)];

LOCKSTEP_UNINSTRUMENTED_ void Keep(const char* start, const char* rest) {
  if (!__sync_bool_compare_and_swap(&state, kEmpty, kBusy)) return;
  size_t size = 0;
  while (*start != 0 && size + 1 < sizeof(summary)) summary[size++] = *start++;
  while (*rest != 0 && size + 1 < sizeof(summary)) summary[size++] = *rest++;
  summary[size] = 0;
  __atomic_store_n(&state, kFull, __ATOMIC_RELEASE);
}

}  // namespace

void BeforeDeathBySanitizer(void (*callback)()) {
  if (__sanitizer_set_death_callback != nullptr) {
    __sanitizer_set_death_callback(callback);
  }
}

std::string_view TakeSanitizerReport(SummaryBuffer& buffer) {
  if (!__sync_bool_compare_and_swap(&state, kFull, kBusy)) return "";
  size_t size = 0;
  for (; summary[size] != 0; ++size) buffer[size] = summary[size];
  __atomic_store_n(&state, kEmpty, __ATOMIC_RELEASE);
  return {buffer.data(), size};
}

bool CanCheckForMemoryLeaks() {
  return __lsan_do_recoverable_leak_check != nullptr;
}

void CheckForMemoryLeaks() {
  if (CanCheckForMemoryLeaks() && __lsan_do_recoverable_leak_check() != 0) {
    Keep("LeakSanitizer: ", "memory was leaked");
  }
}

void SaveCoverage() {
  // GCC links __gcov_dump() only into a program that calls it.
  if (__gcov_dump != nullptr) {
    __gcov_dump();
  } else if (__gcov_exit != nullptr) {
    __gcov_exit();
  }
  if (__llvm_profile_write_file != nullptr) __llvm_profile_write_file();
}

}  // namespace lockstep::internal::inline stacks

// The hooks are weak so that a program may define its own. With Clang they
// cannot be, because it links its sanitizers first and statically, and their
// own weak definitions would win.
#ifdef __clang__
#define LOCKSTEP_HOOK_ LOCKSTEP_UNINSTRUMENTED_
#else
#define LOCKSTEP_HOOK_ [[gnu::weak]] LOCKSTEP_UNINSTRUMENTED_
#endif

// The sanitizers call these.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {

LOCKSTEP_HOOK_ void __sanitizer_report_error_summary(const char* summary) {
  lockstep::internal::Keep("", summary);
  // Print the summary, as the default hook does. Raw system calls avoid the
  // sanitizer's interceptors.
  size_t size = 0;
  while (static_cast<const volatile char*>(summary)[size] != 0) ++size;
  syscall(SYS_write, STDERR_FILENO, summary, size);
  syscall(SYS_write, STDERR_FILENO, "\n", 1);
}

LOCKSTEP_HOOK_ void __ubsan_on_report() {
  const char* kind;
  const char* message;
  const char* file;
  unsigned line;
  unsigned column;
  char* address;
  __ubsan_get_current_report_data(&kind, &message, &file, &line, &column,
                                  &address);
  lockstep::internal::Keep("UndefinedBehaviorSanitizer: ", message);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
