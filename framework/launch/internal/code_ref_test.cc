#include "lockstep/launch/internal/code_ref.h"

#include <dlfcn.h>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep::internal::inline launch {
namespace {

using ::testing::HasSubstr;

void Nothing() {}

TEST(CodeRef, IsAPlaceInAFileAndNoAddress) {
  const auto in_library =
      reinterpret_cast<AnyFunction>(dlsym(RTLD_NEXT, "getpid"));
  for (const AnyFunction function : {&Nothing, in_library}) {
    const CodeRef ref = RefTo(function).value();
    EXPECT_EQ(ref.file.empty(), function == &Nothing);
    EXPECT_LT(ref.offset, 1 << 30);
    EXPECT_EQ(Resolve(ref).value(), function);
  }
}

TEST(CodeRef, RefusesAnotherBuildAMissingFileAndGeneratedCode) {
  CodeRef ref = RefTo(Nothing).value();
  ref.build.back() ^= 1;
  EXPECT_THAT(Resolve(ref).status().message(), HasSubstr("has changed"));
  EXPECT_THAT(Resolve({.file = "/no/such.so"}).status().message(),
              HasSubstr("/no/such.so"));
  EXPECT_THAT(RefTo(reinterpret_cast<AnyFunction>(&ref)).status().message(),
              HasSubstr("cannot travel"));
}

}  // namespace
}  // namespace lockstep::internal::inline launch
