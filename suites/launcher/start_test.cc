// How workers are started, and the environment that they start in.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <string>
#include <vector>

#include "ATen/Parallel.h"
#include "absl/strings/str_cat.h"
#include "suites/models/launches.h"

namespace lockstep {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// The process that loaded the program.
const pid_t loader = getpid();
int changed_by_parent = 0;

struct Origin {
  pid_t pid;
  pid_t parent;
  pid_t loader;
  int changed;
};

Origin OriginOf(const Worker& /*worker*/) {
  return {getpid(), getppid(), loader, changed_by_parent};
}

void ExpectStartedBy(StartMethod method) {
  changed_by_parent = 1;
  const Launcher launcher({.ranks = 2, .start = method});
  const std::vector<Origin> first = launcher.Run(OriginOf);
  const std::vector<Origin> second = launcher.Run(OriginOf);
  EXPECT_NE(first[0].pid, first[1].pid);
  for (const Origin& origin : {first[0], first[1], second[0], second[1]}) {
    EXPECT_EQ(origin.changed, method == StartMethod::kFork ? 1 : 0);
    EXPECT_EQ(origin.loader, method == StartMethod::kSpawn  ? origin.pid
                             : method == StartMethod::kFork ? loader
                                                            : first[0].parent);
  }
}

// Returns the sum of rank + 1 over all ranks.
int SumOverRanks(const Worker& worker) {
  std::vector<at::Tensor> sum = {
      at::full({1}, worker.rank() + 1, worker.device())};
  worker.group()->allreduce(sum)->wait();
  return sum[0].item<int>();
}

std::string Variable(const char* name) {
  return std::string(absl::NullSafeStringView(std::getenv(name)));
}

class Starting : public EachStartMethod {};
LOCKSTEP_LAUNCHING_SUITE(Starting);

TEST_P(Starting, UsesTheMethodAskedFor) { ExpectStartedBy(GetParam()); }

DIST_TEST(InAStandaloneRun, UsesTheMethodAskedFor,
          Parent(StartMethod::kFork).RunIf(Standalone())) {
  ExpectStartedBy(StartMethod::kFork);
  ExpectStartedBy(StartMethod::kForkServer);
}

TEST_P(Starting, LaunchesFollowEachOtherAtDifferentSizes) {
  for (const int size : {3, 1, 4, 2}) {
    EXPECT_EQ(On(size).Run(SumOverRanks),
              std::vector<int>(size, size * (size + 1) / 2));
  }
}

TEST_P(Starting, LaunchesOverlapAndOutliveTheirThread) {
  const auto start = [](int size) { return On(size).Start(SumOverRanks); };
  auto two = std::async(std::launch::async, start, 2).get();
  auto three = start(3);
  EXPECT_THAT(three.Wait(), ElementsAre(6, 6, 6));
  EXPECT_THAT(two.Wait(), ElementsAre(3, 3));
  EXPECT_THROW(two.Wait(), std::logic_error);
}

TEST_P(Starting, WorkersFindTheParentsSurroundingsOfTheMoment) {
  SetVariables({{"GONE", "1"}});
  On(1).Run(OriginOf);
  unsetenv("GONE");
  SetVariables({{"NEW", "a=b"}});
  std::filesystem::current_path(SharedDir());
  const auto seen =
      Launcher({.ranks = 2, .start = GetParam(), .threads = 3})
          .Run([](const Worker& worker) {
            EXPECT_EQ(at::get_num_threads(), 3);
            const Cluster cluster = DetectCluster().value();
            EXPECT_EQ(cluster.rank, worker.rank());
            EXPECT_EQ(cluster.world_size, 2);
            worker.store()->set(absl::StrCat(worker.rank()),
                                absl::StrCat("from ", worker.rank()));
            return absl::StrCat(
                Variable("GONE"), Variable("NEW"), " in ",
                std::filesystem::current_path().native(), " ",
                worker.store()->get_to_str(absl::StrCat(1 - worker.rank())));
          });
  const std::string common =
      "a=b in " + std::filesystem::canonical(SharedDir()).native();
  EXPECT_THAT(seen, ElementsAre(common + " from 1", common + " from 0"));
}

TEST_P(Starting, TheDirectoryLastsAsLongAsTheLaunch) {
  std::filesystem::path dir;
  {
    auto launch =
        On(2).Start([](const Worker& worker) { return worker.dir(); });
    dir = launch.dir();
    EXPECT_THAT(launch.Wait(), ElementsAre(dir, dir));
    EXPECT_TRUE(std::filesystem::is_directory(dir));
  }
  EXPECT_FALSE(std::filesystem::exists(dir));
}

Launcher Node(int node, int ranks, StartMethod method) {
  return Launcher(
      {.ranks = ranks,
       .start = method,
       .connect_lazily = true,
       .nodes = {.rank = node, .world_size = 2, .master_port = Port(0)}});
}

TEST_P(Starting, TwoNodesFormOneWorldAgainAndAgain) {
  const auto start = [](int node) {
    return Node(node, 2, GetParam()).Start([](const Worker& worker) {
      return absl::StrCat(worker.node_rank(), worker.local_rank(),
                          worker.rank(), " ", SumOverRanks(worker));
    });
  };
  for (int round = 0; round < 2; ++round) {
    auto first = start(0);
    auto second = start(1);
    EXPECT_THAT(second.Wait(), ElementsAre("102 10", "113 10"));
    EXPECT_THAT(first.Wait(), ElementsAre("000 10", "011 10"));
  }
}

TEST_P(Starting, NodesPairTheirLaunchesByOrderAndNotByArrival) {
  const auto sum = +[](const Worker& worker, int value) {
    if (value == 0) pause();
    std::vector<at::Tensor> values = {at::full({1}, value)};
    worker.group()->allreduce(values)->wait();
    return values[0].item<int>();
  };
  // The first launch never connects on node 0.
  const auto stuck = Node(0, 1, GetParam()).Start(sum, 0);
  const auto waiting = Node(1, 1, GetParam()).Start(sum, 100);
  auto first = Node(0, 1, GetParam()).Start(sum, 1);
  auto second = Node(1, 1, GetParam()).Start(sum, 2);
  ASSERT_THAT(first.Wait(), ElementsAre(3));
  EXPECT_THAT(second.Wait(), ElementsAre(3));
}

DIST_TEST(Nodes, ThatDoNotComeAreNamed, Parent()) {
  const Launcher launcher({.ranks = 1,
                           .group_timeout = absl::Seconds(1),
                           .nodes = {.world_size = 3, .master_port = Port(0)}});
  EXPECT_THAT([&] { launcher.Run(SumOverRanks); },
              ThrowsMessage<LaunchError>(
                  HasSubstr("ranks 1-2 of 3 did not connect within 1s")));
}

DIST_TEST(ForkServer, IsCleanWhateverItsCallerHasDone,
          Parent(StartMethod::kForkServer)) {
  const int descriptor = fcntl(STDIN_FILENO, F_DUPFD, 500);
  std::signal(SIGUSR1, SIG_IGN);
  std::signal(SIGCHLD, SIG_IGN);
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGTERM);
  sigprocmask(SIG_BLOCK, &blocked, nullptr);
  at::set_num_threads(4);
  at::ones({1 << 20}).sum();

  Launcher({.start = StartMethod::kForkServer, .threads = 2})
      .Run(
          [](const Worker&, int fd) {
            EXPECT_EQ(fcntl(fd, F_GETFD), -1);
            EXPECT_EQ(std::signal(SIGUSR1, SIG_DFL), SIG_DFL);
            sigset_t mask;
            sigprocmask(SIG_BLOCK, nullptr, &mask);
            EXPECT_FALSE(sigismember(&mask, SIGTERM));
            EXPECT_EQ(at::ones({1 << 20}).sum().item<int>(), 1 << 20);
          },
          descriptor);
}

DIST_TEST(ForkServer, StartsOnFirstUseAndAgainIfItDies,
          Parent(StartMethod::kForkServer)) {
  const Launcher launcher({.start = StartMethod::kForkServer});
  EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "there is a child already";
  const pid_t server = launcher.Run(OriginOf)[0].parent;
  ASSERT_EQ(kill(server, SIGKILL), 0);
  EXPECT_NE(launcher.Run(OriginOf)[0].parent, server);
}

DIST_TEST(Refused, IsAMethodThatThePlatformLacks, Parent()) {
  const ScopedMachine windows({.platform = Platform::kWindows});
  EXPECT_THAT(
      [] { Launcher({.start = StartMethod::kFork}); },
      ThrowsMessage<std::invalid_argument>(testing::StrEq(
          "this platform lacks the start method \"fork\". It has: spawn")));
  EXPECT_THAT(
      [] { Launcher({.start = StartMethod::kForkServer}); },
      ThrowsMessage<std::invalid_argument>(HasSubstr("\"forkserver\"")));
  EXPECT_THAT(Launcher({}).Run(SumOverRanks), ElementsAre(1));
}

DIST_TEST(Refused, AreOptionsThatMakeNoSense, Parent()) {
  const std::pair<LaunchOptions, std::string> cases[] = {
      {{.ranks = 0}, "ranks is 0"},
      {{.ranks = 1025}, "from 1 to 1024"},
      {{.threads = 0}, "threads is 0"},
      {{.timeout = absl::ZeroDuration()}, "must be positive"},
      {{.ranks = 2, .gpus = {0}}, "a GPU of its own"},
      {{.ranks = 2, .gpus = {0, 0}}, "a GPU of its own"},
      {{.nodes = {.rank = 1}}, "nodes.rank is 1"}};
  for (const auto& [options, problem] : cases) {
    EXPECT_THAT([&] { Launcher{options}; },
                ThrowsMessage<std::invalid_argument>(HasSubstr(problem)));
  }
  EXPECT_EQ(ParseStartMethod(" Fork_Server "), StartMethod::kForkServer);
  EXPECT_THAT([] { ParseStartMethod("thread"); },
              ThrowsMessage<std::invalid_argument>(
                  HasSubstr("\"thread\". There are: spawn, fork, forkserver")));
}

void LaunchItself(const Worker& /*worker*/) {
  Launcher({.start = StartMethod::kFork}).Run(LaunchItself);
}

DIST_TEST(Refused, IsAFunctionThatLaunchesItself, Parent(StartMethod::kFork)) {
  EXPECT_THAT(
      [] { Launcher({}).Run(LaunchItself); },
      ThrowsMessage<LaunchError>(HasSubstr("Does a function launch itself?")));
}

void ExpectOnlyForkRefused() {
  EXPECT_THAT(
      [] { Launcher({.start = StartMethod::kFork}).Run(SumOverRanks); },
      ThrowsMessage<std::runtime_error>(HasSubstr("has initialised CUDA")));
  EXPECT_THAT(Launcher({.start = StartMethod::kForkServer}).Run(SumOverRanks),
              ElementsAre(1));
}

DIST_TEST(Refused, IsAForkAfterADriverWasInitialised,
          Parent(StartMethod::kFork)
              .Env("FAKE_GPUS", "8")
              .RunIf(Predicate("a machine without the real driver", [] {
                return dlopen("libcuda.so.1", RTLD_LAZY) == nullptr;
              }))) {
  void* driver = dlopen("framework/runif/libfake_driver.so", RTLD_NOW);
  ASSERT_NE(driver, nullptr) << dlerror();
  EXPECT_THAT(Launcher({.start = StartMethod::kFork}).Run(SumOverRanks),
              ElementsAre(1));
  ASSERT_EQ(reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"))(0), 0);
  ExpectOnlyForkRefused();
}

DIST_TEST(OnAGpu, AForkIsRefusedOnceCudaIsInitialised,
          Parent(StartMethod::kFork).RunIf(MinGpus(1))) {
  EXPECT_THAT(
      Launcher({.start = StartMethod::kFork, .gpus = {0}}).Run(SumOverRanks),
      ElementsAre(1));
  at::ones({1}, at::kCUDA);
  ExpectOnlyForkRefused();
}

DIST_TEST(OnAGpu, WorkersConnectByNccl,
          Parent().RunIf(MinGpus(2), BuiltWith(Feature::kNccl))) {
  EXPECT_THAT(Launcher({.ranks = 2, .gpus = {0, 1}}).Run(SumOverRanks),
              Each(3));
}

}  // namespace
}  // namespace lockstep
