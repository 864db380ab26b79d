// Whether dist_cc_test uses its precompiled header. BUILD.bazel compiles this
// file in several ways, and says in USES_HEADER what each must give.

#include <fcntl.h>
#include <netdb.h>
#include <unistd.h>

#include <cstdlib>

#include "framework/internal/precompiled/rules_test.h"

namespace {

#if __has_include("lockstep_precompiled.h")
constexpr bool kUsesHeader = true;
#else
constexpr bool kUsesHeader = false;
#endif

TEST(DistCcTest, UsesTheHeaderWhereItApplies) {
  EXPECT_EQ(kUsesHeader, USES_HEADER);
}

}  // namespace
