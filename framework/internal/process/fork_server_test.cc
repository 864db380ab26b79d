#include "lockstep/internal/process/fork_server.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "lockstep/internal/base/proc_fs.h"
#include "lockstep/internal/process/private_dir.h"

namespace lockstep::internal::inline process {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

int global = 0;

[[noreturn]] void SendPidAndHang(const Channel& channel) {
  channel.Send<pid_t>(getpid());
  while (true) pause();
}

void RunCommand(std::string_view command, const Channel& channel) {
  if (command.starts_with("exit ")) _exit(command.back() - '0');
  if (command == "global") _exit(global++);
  if (command == "threads") _exit(ThreadCount());
  if (command == "hang") SendPidAndHang(channel);
  if (command == "daemon") {
    if (fork() == 0 && setsid() > 0 && fork() == 0) SendPidAndHang(channel);
    _exit(0);
  }
  std::fputs("out ", stdout);
  std::fflush(stdout);
  std::fputs(std::getchar() == EOF ? "no input" : "input", stderr);
  _exit(0);
}

pid_t PidOf(const Child& child) {
  return child.channel.Receive<pid_t>().value().value().message;
}

bool Exists(pid_t pid) { return kill(pid, 0) == 0 || errno != ESRCH; }

class ForkServerTest : public testing::Test {
 protected:
  ForkServerTest() {
    // We adopt orphans, so that we can wait for what a killed process leaves
    // behind.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    global = 7;
    Restart();
  }

  ~ForkServerTest() override {
    server.reset();
    EXPECT_THAT(ChildrenOf(getpid()), IsEmpty());
  }

  void Restart() { server = ForkServer::Start(RunCommand, "").value(); }

  std::map<int, ExitStatus> AwaitEnds(size_t count) const {
    std::map<int, ExitStatus> ends;
    pollfd news{.fd = server->fd(), .events = POLLIN};
    while (ends.size() < count) {
      PollUntil({&news, 1}, absl::InfiniteDuration());
      const std::vector<ChildEnd> taken = server->TakeEnds().value();
      for (const ChildEnd& end : taken) ends.emplace(end.id, end.status);
    }
    return ends;
  }

  ExitStatus RunChild(std::string_view command) const {
    const Child child = server->StartChild(0, command).value();
    return AwaitEnds(1).at(0);
  }

  std::unique_ptr<ForkServer> server;
};

TEST_F(ForkServerTest, EachChildSeesTheOwnerAsItWasAtTheStart) {
  global = 8;
  EXPECT_EQ(RunChild("global"), ExitStatus::Exited(7));
  EXPECT_EQ(RunChild("global"), ExitStatus::Exited(7));
// ThreadSanitizer starts a thread of its own in every fork.
#ifndef __SANITIZE_THREAD__
  std::jthread([&] { EXPECT_EQ(RunChild("threads"), ExitStatus::Exited(1)); });
#endif
}

TEST_F(ForkServerTest, AChildWritesToItsPipeAndReadsNothing) {
  const Child child = server->StartChild(0, "talk").value();
  AwaitEnds(1);
  char text[64] = {};
  EXPECT_GT(read(child.output.get(), text, sizeof(text) - 1), 0);
  EXPECT_STREQ(text, "out no input");
}

TEST_F(ForkServerTest, MoreEndsThanTheChannelHoldsAllArrive) {
  constexpr int kCount = 1000;
  for (int id = 0; id < kCount; ++id) {
    ASSERT_TRUE(server->StartChild(id, "exit " + std::to_string(id % 9)).ok());
  }
  for (const auto& [id, status] : AwaitEnds(kCount)) {
    EXPECT_EQ(status, ExitStatus::Exited(id % 9));
  }
}

TEST_F(ForkServerTest, SignalsOnlyTheChildrenNamed) {
  const Child first = server->StartChild(1, "hang").value();
  const Child second = server->StartChild(2, "hang").value();
  server->Signal({2, 99}, SIGTERM);
  EXPECT_THAT(AwaitEnds(1), ElementsAre(Pair(2, ExitStatus::Killed(SIGTERM))));
  EXPECT_TRUE(Exists(PidOf(first)));
}

TEST_F(ForkServerTest, KillAllEndsStoppedChildrenAndDaemons) {
  const pid_t stopped = PidOf(server->StartChild(0, "hang").value());
  const pid_t daemon = PidOf(server->StartChild(1, "daemon").value());
  server->Signal({0}, SIGSTOP);
  EXPECT_TRUE(server->KillAll().ok());
  EXPECT_FALSE(Exists(stopped));
  EXPECT_FALSE(Exists(daemon));
  EXPECT_EQ(RunChild("exit 3"), ExitStatus::Exited(3));
}

TEST_F(ForkServerTest, StatusesSurviveAnOwnerThatIgnoresSigchld) {
  std::signal(SIGCHLD, SIG_IGN);
  const absl::Cleanup restore = [] { std::signal(SIGCHLD, SIG_DFL); };
  Restart();
  EXPECT_EQ(RunChild("exit 5"), ExitStatus::Exited(5));
}

TEST_F(ForkServerTest, ChildrenDieWithTheServer) {
  const pid_t child = PidOf(server->StartChild(0, "hang").value());
  kill(ChildrenOf(getpid()).at(0), SIGKILL);
  EXPECT_TRUE(absl::IsUnavailable(server->KillAll()));
  EXPECT_FALSE(server->TakeEnds().ok());
  server.reset();

  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(ExitStatus::FromWaitStatus(status), ExitStatus::Killed(SIGKILL));
}

// This process adopts orphans, as a container's first process does.
TEST_F(ForkServerTest, AnOrphanIsHiddenFromAWaitOfTheOwnerThatWouldAdoptIt) {
  server.reset();
  server = ForkServer::Start(RunCommand, "", ForkServer::Parentage::kOrphan,
                             ForkServer::Keeper::kOne)
               .value();
  EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1);
  EXPECT_EQ(errno, ECHILD);
  EXPECT_GT(PidOf(server->StartChild(0, "daemon").value()), 0);
}

TEST_F(ForkServerTest, NothingOutlivesAKilledOwner) {
  server.reset();
  for (const auto parentage :
       {ForkServer::Parentage::kChild, ForkServer::Parentage::kOrphan}) {
    const PrivateDir scratch = PrivateDir::Make().value();
    Pipe release = MakePipe().value();
    if (fork() == 0) {
      release.write_end.Reset();
      server = ForkServer::Start(RunCommand, scratch.path(), parentage).value();
      PidOf(server->StartChild(0, "daemon").value());
      if (fork() != 0) raise(SIGKILL);
      // This fork of the owner keeps the server's channel open.
      char byte;
      _exit(static_cast<int>(read(release.read_end.get(), &byte, 1)));
    }
    wait(nullptr);  // This reaps the owner.
    wait(nullptr);  // This reaps its server, which has reaped the rest.
    release.write_end.Reset();
    wait(nullptr);
    EXPECT_THAT(ChildrenOf(getpid()), IsEmpty());
    EXPECT_FALSE(std::filesystem::exists(scratch.path()));
  }
}

TEST_F(ForkServerTest, OutlivesTheThreadThatStartedIt) {
  std::thread([&] { Restart(); }).join();
  EXPECT_EQ(RunChild("exit 4"), ExitStatus::Exited(4));
}

}  // namespace
}  // namespace lockstep::internal::inline process
