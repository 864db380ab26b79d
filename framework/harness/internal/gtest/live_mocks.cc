#include "lockstep/harness/internal/gtest/live_mocks.h"

#include <dlfcn.h>

#include <type_traits>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/log/absl_check.h"
#include "gmock/gmock.h"
#include "lockstep/harness/internal/gtest/mock_registry.h"

namespace lockstep::internal::inline gtest {
namespace {

// MutexLock takes a pointer before GoogleTest 1.18, and a reference since.
template <typename Mutex>
testing::internal::MutexLock Lock(Mutex& mutex) {
  if constexpr (std::is_constructible_v<testing::internal::MutexLock, Mutex*>) {
    return testing::internal::MutexLock(&mutex);
  } else {
    return testing::internal::MutexLock(mutex);
  }
}

bool IsGlobal(const void* mock) {
  Dl_info file;
  return dladdr(mock, &file) != 0;
}

// Keeps a method's expectations alive for ever. gMock drops expectations once
// it has verified them, and one of them may own its mock, which would then be
// destroyed in the middle of the verification.
struct ExpectationKeeper : MockMethod {
  static void Keep(const MockMethod& method) {
    static absl::NoDestructor<std::vector<UntypedExpectations>> kept;
    kept->push_back(method.*&ExpectationKeeper::untyped_expectations_);
  }
};

// Returns the mocks to verify, after making it safe to verify them.
std::vector<const void*> PrepareMocksForCheck(const MockRegistry& registry) {
  const auto lock = Lock(testing::internal::g_gmock_mutex);
  std::vector<const void*> mocks;
  for (const auto& [mock, state] : registry) {
    if (state.leakable && !IsGlobal(mock)) continue;
    for (const MockMethod* method : state.methods)
      ExpectationKeeper::Keep(*method);
    mocks.push_back(mock);
  }
  return mocks;
}

// A spawned rank destroys its global mocks at exit, and they report to the
// UnitTest object. Constructing that object first makes it outlive them.
[[gnu::constructor(101)]] void MakeUnitTestFirst() {
  testing::UnitTest::GetInstance();
}

}  // namespace

bool CanVerifyLiveMocks() { return FindMockRegistry() != nullptr; }

void VerifyLiveMocks() {
  ABSL_CHECK(CanVerifyLiveMocks());
  for (const void* mock : PrepareMocksForCheck(*FindMockRegistry()))
    testing::Mock::VerifyAndClearExpectations(const_cast<void*>(mock));
}

}  // namespace lockstep::internal::inline gtest
