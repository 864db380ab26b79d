// Helps to test the checks across ranks, by capturing their failures.

#ifndef LOCKSTEP_EXPECT_INTERNAL_FAILURE_OF_H_
#define LOCKSTEP_EXPECT_INTERNAL_FAILURE_OF_H_

#include <functional>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest-spi.h"

namespace lockstep::internal::inline expect {

// Runs `check` and returns the messages of its failures. Those failures do not
// fail the test.
inline std::string FailureOf(const std::function<void()>& check) {
  testing::TestPartResultArray results;
  {
    const testing::ScopedFakeTestPartResultReporter reporter(&results);
    check();
  }
  std::string messages;
  for (int i = 0; i < results.size(); ++i)
    messages += results.GetTestPartResult(i).message();
  return messages;
}

// Matches a result of FailureOf() that comes from Lockstep and has all `texts`.
template <typename... Texts>
auto Reports(const Texts&... texts) {
  return testing::AllOf(testing::StartsWith("[lockstep] "),
                        testing::HasSubstr(texts)...);
}

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_FAILURE_OF_H_
