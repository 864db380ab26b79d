// What the macros of the checks across ranks have in common.

#ifndef LOCKSTEP_EXPECT_INTERNAL_CHECK_MACRO_H_
#define LOCKSTEP_EXPECT_INTERNAL_CHECK_MACRO_H_

#include <optional>
#include <string>

#include "gtest/gtest.h"

namespace lockstep::internal::inline expect {

// The message of a Finding, or nothing if the check has passed.
using CheckResult = std::optional<std::string>;

// A formatter for EXPECT_PRED_FORMAT1 that fails with exactly the message in
// `result`, so that GoogleTest adds no words of its own.
inline testing::AssertionResult Verbatim(const char* /*expression*/,
                                         const CheckResult& result) {
  return result ? testing::AssertionFailure() << *result << "\n"
                : testing::AssertionSuccess();
}

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_CHECK_MACRO_H_
