#include "lockstep/internal/process/self_exec.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lockstep/internal/base/proc_fs.h"

namespace lockstep::internal::inline process {
namespace {

constexpr char kSelf[] = "/proc/self/exe";

// This stands in for the process id when a debugger starts the program, because
// the id is not known then.
constexpr pid_t kAnyProcess = 0;

// Returns the name of an environment variable that holds "<pid>:<descriptor>".
// The id keeps a program that a static initializer starts from taking the role.
std::string VariableOf(std::string_view role) {
  return absl::StrCat("LOCKSTEP_INTERNAL_", role);
}

std::optional<int> DescriptorOf(std::string_view role) {
  std::string_view value =
      absl::NullSafeStringView(std::getenv(VariableOf(role).c_str()));
  int fd;
  if ((!absl::ConsumePrefix(&value, absl::StrCat(getpid(), ":")) &&
       !absl::ConsumePrefix(&value, absl::StrCat(kAnyProcess, ":"))) ||
      !absl::SimpleAtoi(value, &fd)) {
    return std::nullopt;
  }
  return fd;
}

}  // namespace

void ExecuteSelf(std::string_view role,
                 const std::vector<std::string>& arguments, Channel channel,
                 std::string_view under) {
  std::vector<std::string> texts = arguments;
  if (!under.empty()) {
    std::error_code ignored;
    texts.at(0) = std::filesystem::read_symlink(kSelf, ignored);
    texts.insert(texts.begin(),
                 {"sh", "-c", absl::StrCat("exec ", under, " \"$@\""), "sh"});
  }
  std::vector<char*> words(texts.size() + 1);
  std::ranges::transform(texts, words.begin(),
                         [](std::string& text) { return text.data(); });

  // We avoid setenv(), because another thread may have held its lock at the
  // fork.
  const std::string name = VariableOf(role) + "=";
  std::string own = absl::StrCat(name, under.empty() ? getpid() : kAnyProcess,
                                 ":", channel.fd());
  std::vector<char*> variables = {own.data()};
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!absl::StartsWith(*entry, name)) variables.push_back(*entry);
  }
  variables.push_back(nullptr);

  fcntl(channel.fd(), F_SETFD, 0);
  execve(under.empty() ? kSelf : "/bin/sh", words.data(), variables.data());
  WriteAll(STDERR_FILENO,
           absl::StrCat("lockstep: cannot execute the program again: ",
                        strerrordesc_np(errno), "\n"))
      .IgnoreError();
  _exit(EXIT_FAILURE);
}

std::optional<Channel> TakeChannelOf(std::string_view role) {
  const std::optional<int> fd = DescriptorOf(role);
  unsetenv(VariableOf(role).c_str());
  if (!fd) return std::nullopt;
  fcntl(*fd, F_SETFD, FD_CLOEXEC);
  return Channel(Fd(*fd));
}

void ResetInheritedState() {
  for (int signal = 1; signal < NSIG; ++signal) std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);

  for (const int fd : OpenDescriptors()) {
    if (fd > STDERR_FILENO) fcntl(fd, F_SETFD, FD_CLOEXEC);
  }
}

void OpenClosedStandardStreams() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    // open() takes the lowest number that is free.
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

}  // namespace lockstep::internal::inline process
