// What the macros of the checks across ranks have in common.

#ifndef LOCKSTEP_EXPECT_INTERNAL_CHECK_MACRO_H_
#define LOCKSTEP_EXPECT_INTERNAL_CHECK_MACRO_H_

#include <optional>

#include "gtest/gtest.h"
#include "lockstep/check/internal/common/finding.h"
#include "lockstep/harness/internal/rank/finding_message.h"

namespace lockstep::internal::inline expect {

// What a check has found, or nothing if the check has passed.
using CheckResult = std::optional<Finding>;

// A formatter for EXPECT_PRED_FORMAT1 that fails with exactly the message for
// `result`, so that GoogleTest adds no words of its own.
inline testing::AssertionResult Verbatim(const char* /*expression*/,
                                         const CheckResult& result) {
  return result
             ? testing::AssertionFailure() << FailureMessageFor(*result) << "\n"
             : testing::AssertionSuccess();
}

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_CHECK_MACRO_H_
