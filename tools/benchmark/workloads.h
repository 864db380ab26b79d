// What the programs that the benchmark times have in common. Each run of one
// has $BENCHMARK_CASES cases of the workload $BENCHMARK_WORKLOAD, and no other
// test.

#ifndef LOCKSTEP_TOOLS_BENCHMARK_WORKLOADS_H_
#define LOCKSTEP_TOOLS_BENCHMARK_WORKLOADS_H_

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/string_view.h"
#include "lockstep/lockstep.h"

// Declares the fixture `name`, for one TEST_P or DIST_TEST_P.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define WORKLOAD(name)                                 \
  class name : public testing::TestWithParam<int> {};  \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(name); \
  INSTANTIATE_TEST_SUITE_P(, name, testing::Range(0, CasesOf(#name)))
// NOLINTEND(bugprone-macro-parentheses)

namespace lockstep::benchmark {

inline std::string_view Variable(const char* name) {
  return absl::NullSafeStringView(std::getenv(name));
}

inline int CasesOf(std::string_view workload) {
  int cases = 0;
  return Variable("BENCHMARK_WORKLOAD") == workload &&
                 absl::SimpleAtoi(Variable("BENCHMARK_CASES"), &cases)
             ? cases
             : 0;
}

// For what a program measures itself. Appends to $BENCHMARK_FIGURES.
inline void NoteFigure(double value) {
  std::ofstream(std::string(Variable("BENCHMARK_FIGURES")), std::ios::app)
      << value << "\n";
}

// The least that fresh processes can cost: they do nothing but exit.
inline void ForkAndReap(int count) {
  for (int i = 0; i < count; ++i) {
    const pid_t child = fork();
    if (child == 0) _exit(EXIT_SUCCESS);
    ASSERT_GT(child, 0);
  }
  for (int i = 0; i < count; ++i) ASSERT_GT(wait(nullptr), 0);
}

}  // namespace lockstep::benchmark

#endif  // LOCKSTEP_TOOLS_BENCHMARK_WORKLOADS_H_
