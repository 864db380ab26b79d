#include "lockstep/harness/spawn.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gtest/gtest.h"

namespace lockstep::internal {
namespace {

// Holds "<pid>:<descriptor>". The id keeps a program that a static initialiser
// starts from taking itself for the rank.
constexpr char kVariable[] = "LOCKSTEP_INTERNAL_RANK";

}  // namespace

void ExecuteAsRank(const Invocation& invocation, Channel channel) {
  std::vector<char*> arguments;
  for (const std::string& argument : invocation.arguments) {
    // With this flag GoogleTest connects to a server as it starts.
    if (absl::StrContains(argument, "gtest_stream_result_to=")) continue;
    arguments.push_back(const_cast<char*>(argument.c_str()));
  }
  arguments.push_back(nullptr);

  fcntl(channel.fd(), F_SETFD, 0);
  setenv(kVariable, absl::StrCat(getpid(), ":", channel.fd()).c_str(),
         /*replace=*/1);
  // Otherwise each rank takes its UnitTest::random_seed() from the clock.
  setenv("GTEST_RANDOM_SEED",
         absl::StrCat(testing::UnitTest::GetInstance()->random_seed()).c_str(),
         /*replace=*/1);
  if (chdir(invocation.directory.c_str()) == 0) {
    execv("/proc/self/exe", arguments.data());
  }
  std::perror("lockstep: cannot execute the program again");
  _exit(EXIT_FAILURE);
}

std::optional<Channel> TakeSpawnChannel() {
  const char* value = std::getenv(kVariable);
  if (value == nullptr) return std::nullopt;
  const std::pair<std::string, std::string> parts = absl::StrSplit(value, ':');
  unsetenv(kVariable);
  int fd;
  if (parts.first != absl::StrCat(getpid()) ||
      !absl::SimpleAtoi(parts.second, &fd)) {
    return std::nullopt;
  }
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return Channel(Fd(fd));
}

}  // namespace lockstep::internal
