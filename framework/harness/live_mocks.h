// Checks the expectations of mocks that are never destroyed.
//
// gMock checks a mock as it is destroyed, and looks for leaked ones as the
// program exits. A forked rank must not run the destructors that it inherited,
// so it would miss both global and leaked mocks.

#ifndef LOCKSTEP_HARNESS_LIVE_MOCKS_H_
#define LOCKSTEP_HARNESS_LIVE_MOCKS_H_

#include "absl/functional/function_ref.h"

namespace lockstep::internal {

// Reports each unmet expectation of a living mock as a test failure, then calls
// `end`, which must end the process: gMock is unusable afterwards. Checks
// nothing unless gMock is a shared library.
[[noreturn]] void VerifyLiveMocksAndEnd(absl::FunctionRef<void()> end);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_HARNESS_LIVE_MOCKS_H_
