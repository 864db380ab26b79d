// For the tests of the checks across ranks.

#ifndef LOCKSTEP_EXPECT_INTERNAL_FAILURE_OF_H_
#define LOCKSTEP_EXPECT_INTERNAL_FAILURE_OF_H_

#include <functional>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest-spi.h"

namespace lockstep::internal::inline expect {

// The messages of the failures of `check`, which then do not fail the test.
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

// Of such messages.
template <typename... Texts>
auto Reports(const Texts&... texts) {
  return testing::AllOf(testing::StartsWith("[lockstep] "),
                        testing::HasSubstr(texts)...);
}

}  // namespace lockstep::internal::inline expect

#endif  // LOCKSTEP_EXPECT_INTERNAL_FAILURE_OF_H_
