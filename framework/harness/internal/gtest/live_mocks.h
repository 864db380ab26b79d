// Checks the expectations of mocks that are never destroyed.
//
// gMock checks a mock as it is destroyed, and looks for leaked ones as the
// program exits. A forked rank must not run the destructors that it inherited,
// so it would miss both global and leaked mocks.

#ifndef LOCKSTEP_HARNESS_INTERNAL_GTEST_LIVE_MOCKS_H_
#define LOCKSTEP_HARNESS_INTERNAL_GTEST_LIVE_MOCKS_H_

namespace lockstep::internal::inline gtest {

// Call it once, before the first fork.
void FindMockRegistry();

// Reports each unmet expectation of a living mock as a test failure, and clears
// the expectations. Leaves alone a mock on the heap that is allowed to leak.
// --gmock_catch_leaked_mocks=0 excuses none, as a global may own any of them.
void VerifyLiveMocks();

}  // namespace lockstep::internal::inline gtest

#endif  // LOCKSTEP_HARNESS_INTERNAL_GTEST_LIVE_MOCKS_H_
