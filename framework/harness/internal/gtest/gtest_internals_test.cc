// Fails when a release of GoogleTest moves what gtest_internals.h mirrors.

#include "lockstep/harness/internal/gtest/gtest_internals.h"

#include <sys/wait.h>
#include <unistd.h>

#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep::internal::inline gtest {
namespace {

using ::testing::ElementsAre;

testing::Environment* const kFirst =
    testing::AddGlobalTestEnvironment(new testing::Environment);
testing::Environment* const kSecond =
    testing::AddGlobalTestEnvironment(new testing::Environment);

const testing::TestInfo& ThisTest() {
  return *testing::UnitTest::GetInstance()->current_test_info();
}

TEST(GtestInternals, FindTheEnvironments) {
  EXPECT_THAT(Environments(), ElementsAre(kFirst, kSecond));
}

TEST(GtestInternals, FindTheListeners) {
  EXPECT_THAT(UsersListeners(), testing::IsEmpty());
  auto* const own = new testing::EmptyTestEventListener;
  testing::UnitTest::GetInstance()->listeners().Append(own);
  EXPECT_GT(Listeners().size(), 1);
  EXPECT_THAT(UsersListeners(), ElementsAre(own));
}

TEST(GtestInternals, KnowAPlainTest) {
  EXPECT_FALSE(IsValueParameterized(ThisTest()));
}

class ExitsAtTestStart : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { _exit(2); }
};

// Exits with 0 if a failure goes to the second of two tests, and only there.
void FailAsAnotherTest() {
  testing::TestSuite& suite = *AllSuites().back();
  testing::TestInfo& first = *TestsOf(suite)[0];
  testing::TestInfo& second = *TestsOf(suite)[1];
  RunAsTest(suite, first, [&] {
    Listeners().push_back(new ExitsAtTestStart);
    SetCurrentTest(second);
    ADD_FAILURE();
    _exit(second.result()->Failed() && !first.result()->Failed() ? 0 : 1);
  });
}

TEST(GtestInternals, ChangeTheCurrentTest) {
  // EXPECT_EXIT would not work, because listeners get no events in its child.
  const pid_t child = fork();
  if (child == 0) FailAsAnotherTest();
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

template <typename Parameter>
class Values : public testing::TestWithParam<Parameter> {
 protected:
  // GetParam() of each test of this suite.
  std::vector<Parameter> All() const {
    std::vector<Parameter> values;
    for (const testing::TestInfo* test :
         TestsOf(*testing::UnitTest::GetInstance()->current_test_suite())) {
      EXPECT_TRUE(IsValueParameterized(*test));
      SelectParameter<Parameter>(*test);
      values.push_back(this->GetParam());
    }
    return values;
  }
};

using Chars = Values<char>;
using Strings = Values<std::string>;
using Wide = Values<long double>;  // NOLINT(google-runtime-float)

TEST_P(Chars, AreSelected) { EXPECT_THAT(All(), ElementsAre('a', 'b')); }
TEST_P(Strings, AreSelected) { EXPECT_THAT(All(), ElementsAre("a", "b")); }
TEST_P(Wide, AreSelected) { EXPECT_THAT(All(), ElementsAre(1, 2)); }

INSTANTIATE_TEST_SUITE_P(, Chars, testing::Values('a', 'b'));
INSTANTIATE_TEST_SUITE_P(, Strings, testing::Values("a", "b"));
INSTANTIATE_TEST_SUITE_P(, Wide, testing::Values(1, 2));

}  // namespace
}  // namespace lockstep::internal::inline gtest
