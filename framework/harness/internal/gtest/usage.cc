#include "lockstep/harness/internal/gtest/usage.h"

namespace testing::internal {
// GoogleTest exports this, but declares it in a header that is not installed.
extern bool g_help_flag;
}  // namespace testing::internal

namespace lockstep::internal::inline gtest {

bool HasPrintedUsage() { return testing::internal::g_help_flag; }

}  // namespace lockstep::internal::inline gtest
