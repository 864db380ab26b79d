// Tells whether GoogleTest has answered the command line with its usage text.

#ifndef LOCKSTEP_HARNESS_INTERNAL_GTEST_USAGE_H_
#define LOCKSTEP_HARNESS_INTERNAL_GTEST_USAGE_H_

namespace lockstep::internal::inline gtest {

// InitGoogleTest() prints its usage for --help, and also for a --gtest_* flag
// that it cannot read. RUN_ALL_TESTS() then runs nothing, and returns 0.
bool HasPrintedUsage();

}  // namespace lockstep::internal::inline gtest

#endif  // LOCKSTEP_HARNESS_INTERNAL_GTEST_USAGE_H_
