#include "lockstep/internal/process/run_in_child.h"

#include <unistd.h>

#include <csignal>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::internal::inline process {
namespace {

using ::testing::HasSubstr;

std::string ErrorOf(absl::FunctionRef<void()> action,
                    absl::Duration limit = absl::Minutes(1)) {
  const auto function = [&] {
    action();
    return std::string("an answer");
  };
  return std::string(RunInChild(function, limit).status().message());
}

TEST(RunInChild, ReturnsAnAnswerOfAnyLengthAndChangesNothingHere) {
  int calls = 0;
  for (const size_t size : {0, 1'000'000}) {
    const auto function = [&] {
      ++calls;
      return std::string(size, '\0');
    };
    EXPECT_EQ(RunInChild(function, absl::Minutes(1)).value().size(), size);
  }
  EXPECT_EQ(calls, 0);
}

TEST(RunInChild, SaysHowTheChildEndedWithoutAnAnswer) {
  EXPECT_EQ(ErrorOf([] { raise(SIGKILL); }), "died of SIGKILL (Killed)");
  EXPECT_EQ(ErrorOf([] { _exit(0); }), "exited with status 0");
  EXPECT_THAT(ErrorOf([] { throw 1; }), HasSubstr("died of SIGABRT"));
}

TEST(RunInChild, KillsAndReapsAChildThatTakesTooLong) {
  EXPECT_EQ(ErrorOf([] { pause(); }, absl::Milliseconds(5)),
            "took more than 5ms");
  EXPECT_THAT(ChildrenOf(getpid()), testing::IsEmpty());
}

TEST(ChildCall, KillsAndReapsAChildWhoseAnswerIsNotWanted) {
  {
    const ChildCall call([] { return std::to_string(pause()); });
    EXPECT_THAT(ChildrenOf(getpid()), testing::SizeIs(1));
  }
  EXPECT_THAT(ChildrenOf(getpid()), testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep::internal::inline process
