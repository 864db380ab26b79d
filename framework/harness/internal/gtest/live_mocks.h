// Checks the expectations of mocks that are never destroyed.
//
// gMock checks a mock as it is destroyed, and looks for leaked ones as the
// program exits. A forked rank must not run the destructors that it inherited,
// so it would miss both global and leaked mocks.

#ifndef LOCKSTEP_HARNESS_INTERNAL_GTEST_LIVE_MOCKS_H_
#define LOCKSTEP_HARNESS_INTERNAL_GTEST_LIVE_MOCKS_H_

namespace lockstep::internal::inline gtest {

// Whether this gMock's live mocks can be found. If not, a forked process could
// pass with unmet expectations, so the caller must spawn it or fail the test.
//
// The first call searches memory (see mock_registry.h). Make it before forking,
// and if possible before there are other threads.
bool CanVerifyLiveMocks();

// Reports each unmet expectation of a live mock as a test failure, and clears
// the expectations. Requires CanVerifyLiveMocks().
//
// A mock on the heap that was given to Mock::AllowLeak() is left alone.
// --gmock_catch_leaked_mocks=0 exempts no mock, because any of them may be
// owned by a global, and so would be verified in a normal exit.
void VerifyLiveMocks();

}  // namespace lockstep::internal::inline gtest

#endif  // LOCKSTEP_HARNESS_INTERNAL_GTEST_LIVE_MOCKS_H_
