#include "lockstep/harness/internal/common/spawn.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "lockstep/internal/process/self_exec.h"

namespace lockstep::internal::inline harness {
namespace {

constexpr std::string_view kRole = "RANK";

}  // namespace

void ExecuteAsRank(const Invocation& invocation, Channel channel,
                   std::string_view under) {
  std::vector<std::string> arguments = invocation.arguments;
  // With this flag GoogleTest connects to a server as it starts.
  std::erase_if(arguments, [](const std::string& argument) {
    return absl::StrContains(argument, "gtest_stream_result_to=");
  });
  // Otherwise each rank takes its UnitTest::random_seed() from the clock.
  setenv("GTEST_RANDOM_SEED",
         absl::StrCat(testing::UnitTest::GetInstance()->random_seed()).c_str(),
         /*replace=*/1);
  if (chdir(invocation.directory.c_str()) != 0) {
    std::perror("lockstep: cannot execute the program again");
    _exit(EXIT_FAILURE);
  }
  ExecuteSelf(kRole, arguments, std::move(channel), under);
}

std::optional<Channel> TakeSpawnChannel() { return TakeChannelOf(kRole); }

}  // namespace lockstep::internal::inline harness
