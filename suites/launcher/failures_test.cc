// Workers that fail, and workers that are signalled.

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest-spi.h"
#include "suites/models/launches.h"

// Replaces the C library's kill(), to log the real calls in whichever process
// of this program makes them.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int kill(pid_t pid, int signal) {
  if (const char* log = std::getenv("KILL_LOG");
      log != nullptr && signal == SIGUSR1) {
    std::ofstream(log, std::ios::app) << pid << "\n";
  }
  return static_cast<int>(syscall(SYS_kill, pid, signal));
}

namespace lockstep {
namespace {

using Cause = LaunchError::Cause;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Property;
using ::testing::StartsWith;

template <typename... Matchers>
auto FailsAs(int rank, Cause cause, const Matchers&... message) {
  return testing::Throws<LaunchError>(
      AllOf(Property("rank", &LaunchError::rank, rank),
            Property("cause", &LaunchError::cause, cause),
            Property("what", &LaunchError::what, AllOf(message...))));
}

// Rank 1 runs `action` while the others wait for it.
void WhilePeersWait(const Worker& worker, void (*action)()) {
  if (worker.rank() == 1) return action();
  Barrier(worker);
}

// Lets the parent wait until its workers have reached a point.
class Arrivals {
 public:
  Arrivals() { EXPECT_EQ(mkfifo(path.c_str(), 0600), 0); }

  static void Arrive(const std::filesystem::path& fifo) {
    std::ofstream(fifo) << "x";
  }
  void Await(int workers) const {
    std::fstream(path).read(std::string(workers, ' ').data(), workers);
  }

  const std::filesystem::path path = SharedDir() / "fifo";
};

class Failures : public EachStartMethod {
 protected:
  static auto Doing(void (*action)(),
                    absl::Duration timeout = absl::InfiniteDuration()) {
    return [=] {
      Launcher({.ranks = 3, .start = GetParam(), .timeout = timeout})
          .Run(WhilePeersWait, action);
    };
  }
};
LOCKSTEP_LAUNCHING_SUITE(Failures);

void LoadBatch() { throw std::length_error("the batch is empty"); }

TEST_P(Failures, AnExceptionComesWithItsRankAndStack) {
  EXPECT_THAT(
      Doing(LoadBatch),
      FailsAs(
          1, Cause::kException,
          StartsWith("rank 1 threw std::length_error: the batch is empty\n"),
          ContainsRegex("#0 [^\n]*LoadBatch +[^\n]*failures_test.cc:[0-9]+"),
          Not(HasSubstr("RunWorker"))));
  EXPECT_THAT(Doing([] { at::ones(2) + at::ones(3); }),
              FailsAs(1, Cause::kException, HasSubstr("must match"),
                      Not(HasSubstr("frame #"))));
  EXPECT_THAT(
      Doing([] { throw std::runtime_error(std::string(1 << 20, '\xff')); }),
      FailsAs(1, Cause::kException, HasSubstr("\\xff"),
              HasSubstr("bytes cut")));
}

void Crash() { raise(SIGSEGV); }

TEST_P(Failures, ACrashComesWithItsRankAndStack) {
  EXPECT_THAT(Doing(Crash),
              FailsAs(1, Cause::kCrash, StartsWith("rank 1 died of SIGSEGV"),
                      HasSubstr("Crash")));
  EXPECT_THAT(Doing([] { raise(SIGKILL); }),
              FailsAs(1, Cause::kCrash, StartsWith("rank 1 died of SIGKILL")));
  EXPECT_THAT(
      Doing([] { std::thread(LoadBatch).join(); }),
      FailsAs(
          1, Cause::kCrash,
          HasSubstr("nothing caught std::length_error: the batch is empty")));
}

TEST_P(Failures, AnExitIsOneEvenWithStatusZero) {
  EXPECT_THAT(
      Doing([] { std::exit(0); }),
      FailsAs(1, Cause::kExit,
              StartsWith(
                  "rank 1 exited with status 0 before its function returned")));
  EXPECT_THAT(
      [] { On(1).Run([](const Worker&) { std::atexit([] { _exit(3); }); }); },
      FailsAs(0, Cause::kExit,
              StartsWith(
                  "rank 0 exited with status 3 after its function returned")));
}

void Hang() {
  std::signal(SIGTERM, SIG_IGN);
  while (true) pause();
}

// This polls, because there is no event for when a process blocks.
void AwaitBlocked(pid_t pid) {
  std::string stat;
  while (!absl::StrContains(stat, ") S ")) {
    std::this_thread::yield();
    std::getline(std::ifstream(absl::StrCat("/proc/", pid, "/stat")), stat);
  }
}

TEST_P(Failures, AHangIsBlamedOnTheRankThatWaitsForNoPeer) {
  // The timeout is checked only in Wait(), so the workers get to their places
  // however slow they are.
  const Arrivals arrivals;
  const at::Tensor pids = at::zeros({3}, at::kInt);
  auto launch =
      Launcher({.ranks = 3, .start = GetParam(), .timeout = absl::Seconds(1)})
          .Start(
              [](const Worker& worker, const at::Tensor& own,
                 const std::filesystem::path& ready) {
                own[worker.rank()] = getpid();
                const auto work =
                    worker.rank() == 1
                        ? nullptr
                        : worker.group()->getDefaultBackend()->barrier();
                Arrivals::Arrive(ready);
                work ? static_cast<void>(work->wait()) : Hang();
              },
              pids, arrivals.path);
  arrivals.Await(3);
  for (const at::Tensor& pid : pids.unbind()) AwaitBlocked(pid.item<pid_t>());
  EXPECT_THAT(
      [&] { launch.Wait(); },
      FailsAs(
          1, Cause::kTimeout,
          StartsWith("rank 1 did not return within 1s, and ranks 0,2 waited"),
          HasSubstr("Hang")));
}

TEST_P(Failures, ARankThatReturnsWhileOthersWaitHangsNobody) {
  EXPECT_THAT(Doing([] {}), testing::ThrowsMessage<LaunchError>(
                                HasSubstr("rank 1 had already returned")));
}

TEST_P(Failures, AFailedExpectFailsTheTest) {
  const auto launch = [](void (*action)()) {
    On(2).Run([](const Worker& worker,
                 void (*own)()) { worker.rank() == 1 ? own() : void(); },
              action);
  };
  EXPECT_NONFATAL_FAILURE(launch([] { EXPECT_EQ(1, 2); }),
                          "In launched rank 1:");
  EXPECT_NONFATAL_FAILURE(
      launch([] { std::thread([] { FAIL() << "from a thread"; }).join(); }),
      "from a thread");
  EXPECT_NONFATAL_FAILURE(launch([] { GTEST_SKIP(); }), "cannot skip");
}

testing::MockFunction<void()> global_mock;

TEST_P(Failures, AnUnmetExpectationFailsTheTestIfItIsTheWorkersOwn) {
  testing::MockFunction<void()> pending;
  EXPECT_CALL(pending, Call);
  EXPECT_NONFATAL_FAILURE(
      On(1).Run([](const Worker&) { EXPECT_CALL(global_mock, Call); }),
      "never called");
  pending.Call();
}

TEST_P(Failures, ARankThatReturnsUnconnectedHangsNobody) {
  const Launcher lazy(
      {.ranks = 3, .start = GetParam(), .connect_lazily = true});
  EXPECT_THAT([&] { lazy.Run(WhilePeersWait, +[] {}); },
              testing::ThrowsMessage<LaunchError>(
                  HasSubstr("rank 1, which never asked for its group")));
}

TEST_P(Failures, AFailedAssertIsTheCauseOfItsPeersErrors) {
  testing::TestPartResultArray results;
  auto launch = On(2).Start(WhilePeersWait, +[] { FAIL(); });
  const auto wait = [&] {
    const testing::ScopedFakeTestPartResultReporter reporter(&results);
    launch.Wait();
  };
  EXPECT_THAT(wait,
              FailsAs(1, Cause::kAssertion, HasSubstr("while rank 0 waited")));
  EXPECT_EQ(results.size(), 1);
}

TEST_P(Failures, NothingThatWorkersStartedOutlivesTheLaunch) {
  const pid_t daemon = On(1).Run([](const Worker&) {
    const pid_t pid = fork();
    if (pid == 0 && setsid() > 0) Hang();
    return pid;
  })[0];
  EXPECT_EQ(kill(daemon, 0), -1);
}

// Workers that wait for SIGUSR1, and return its number.
class Signals : public EachStartMethod {
 protected:
  Signals() { SetVariables({{"KILL_LOG", log_}}); }

  // Returns once all are waiting.
  Launch<int> StartWaiting(int ranks) {
    const Arrivals arrivals;
    Launch<int> launch = On(ranks).Start(
        [](const Worker& worker, const at::Tensor& pids,
           const std::filesystem::path& ready) {
          static int pipe_ends[2];
          EXPECT_EQ(pipe(pipe_ends), 0);
          const auto note = [](int signal) {
            std::ignore = write(pipe_ends[1], &signal, sizeof(signal));
          };
          std::signal(SIGUSR1, note);
          std::signal(SIGUSR2, note);
          pids[worker.rank()] = getpid();
          Arrivals::Arrive(ready);
          int signal = 0;
          EXPECT_GT(read(pipe_ends[0], &signal, sizeof(signal)), 0);
          return signal;
        },
        pids_, arrivals.path);
    arrivals.Await(ranks);
    return launch;
  }

  pid_t PidOf(int rank) const { return pids_[rank].item<pid_t>(); }

  std::vector<pid_t> Signalled() const {
    std::ifstream log(log_);
    return {std::istream_iterator<pid_t>(log), {}};
  }

  const std::filesystem::path log_ = SharedDir() / "log";
  const at::Tensor pids_ = at::zeros({4}, at::kInt);
};
LOCKSTEP_LAUNCHING_SUITE(Signals);

TEST_P(Signals, GoToEachLiveWorkerInRankOrder) {
  Launch<int> launch = StartWaiting(4);
  ASSERT_EQ(kill(PidOf(1), SIGUSR2), 0);
  // This polls, because a grandparent is not notified when a process is reaped.
  while (kill(PidOf(1), 0) == 0) std::this_thread::yield();

  launch.Kill(SIGUSR1);
  EXPECT_THAT(launch.Wait(), ElementsAre(SIGUSR1, SIGUSR2, SIGUSR1, SIGUSR1));
  launch.Kill(SIGUSR1);
  EXPECT_THAT(Signalled(), ElementsAre(PidOf(0), PidOf(2), PidOf(3)));
  EXPECT_THROW(launch.Kill(-1), std::invalid_argument);
}

TEST_P(Signals, EndAWaitOnAnotherThread) {
  Launch<int> launch = StartWaiting(1);
  const std::jthread killer([&] { launch.Kill(SIGTERM); });
  EXPECT_THAT([&] { launch.Wait(); },
              FailsAs(0, Cause::kCrash, StartsWith("rank 0 died of SIGTERM")));
}

TEST_P(Signals, ADroppedLaunchKillsItsWorkers) {
  std::ignore = StartWaiting(2);
  EXPECT_EQ(kill(PidOf(0), 0), -1);
  EXPECT_EQ(kill(PidOf(1), 0), -1);
}

TEST_P(Signals, TheDeathOfTheServerIsAnError) {
  EXPECT_THAT(
      [] {
        On(2).Run([](const Worker&) { kill(getppid(), SIGKILL), Hang(); });
      },
      testing::ThrowsMessage<std::runtime_error>(
          HasSubstr("the process that starts the workers died")));
}

}  // namespace
}  // namespace lockstep
