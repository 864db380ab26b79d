#include "lockstep/harness/internal/gtest/death_tests.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "lockstep/internal/base/fd.h"

namespace lockstep::internal::inline gtest {
namespace {

constexpr char kVariable[] = "LOCKSTEP_INTERNAL_RANK_PID";

}  // namespace

void PreferFastDeathTests() { GTEST_FLAG_SET(death_test_style, "fast"); }

void MarkChildrenOfThisRank() {
  setenv(kVariable, absl::StrCat(getpid()).c_str(), /*replace=*/1);
}

void RefuseDeathTestOfARank() {
  const char* rank = std::getenv(kVariable);
  // The flag's value is "<file>|<line>|<index>|<descriptor for the outcome>".
  const std::string flag = GTEST_FLAG_GET(internal_run_death_test);
  int fd;
  if (rank == nullptr || rank != absl::StrCat(getppid()) ||
      !absl::SimpleAtoi(flag.substr(flag.rfind('|') + 1), &fd)) {
    return;
  }
  std::fputs(
      "lockstep: a death test in a rank cannot use the threadsafe style, as "
      "the program that it executes is no rank. The statement was not run. "
      "Remove the line that sets death_test_style.\n",
      stderr);
  WriteAll(fd, "L").IgnoreError();  // "L" means that the statement lived.
  _exit(EXIT_FAILURE);
}

}  // namespace lockstep::internal::inline gtest
