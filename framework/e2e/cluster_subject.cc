// Tests on Gloo that are meant for 2 nodes, and that also run on one machine.

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "ATen/ATen.h"
#include "absl/strings/str_format.h"
#include "lockstep/torch.h"

namespace lockstep {
namespace {

using Tensors = std::vector<at::Tensor>;

at::Tensor Sum(const at::Tensor& values,
               const c10::intrusive_ptr<c10d::ProcessGroup>& group = Group()) {
  Tensors tensors = {values};
  group->allreduce(tensors)->wait();
  return values;
}

double SumOfOnes(
    const c10::intrusive_ptr<c10d::ProcessGroup>& group = Group()) {
  return Sum(at::ones({1}), group).item<double>();
}

DIST_TEST(Passing, Sums, World(1, 3, 4)) {
  EXPECT_EQ(SumOfOnes(), WorldSize());
}

DIST_TEST(Passing, KnowsItsPlace, World(4)) {
  absl::PrintF("rank %d is local rank %s of %s\n", Rank(),
               std::getenv("LOCAL_RANK"), std::getenv("LOCAL_WORLD_SIZE"));
  std::ofstream(SharedDir() / std::to_string(Rank())) << 1;
  Sync();
  absl::PrintF(
      "rank %d sees %d files\n", Rank(),
      std::distance(std::filesystem::directory_iterator(SharedDir()), {}));
}

DIST_TEST(Passing, UsesTheHarness, World(4).SameSeed()) {
  if (const auto group = NewGroup({1, 2})) {
    EXPECT_EQ(SumOfOnes(group), 2);
  }
  if (Rank() == 3) Store()->set("key", "value");
  EXPECT_EQ(Store()->get_to_str("key"), "value");
  EXPECT_REPLICATED(Port(1));
  EXPECT_REPLICATED(at::rand({300, 1000}));
}

// The later message may reach the checker before the first receive does.
DIST_TEST(Passing, ReceivesFromAnyRank, World(4)) {
  for (const int sender : {2, 1, 2, 0}) {
    Tensors message = {at::ones({sender + 1})};
    if (Rank() == sender) Group()->send(message, 3, 0)->wait();
    if (Rank() == 3) Group()->recvAnysource(message, 0)->wait();
    Group()->barrier()->wait();
  }
}

DIST_TEST(Passing, SurvivesAKill,
          World(4).Inject(Fault::Kill(3, AtPoint("end")))) {
  FaultPoint("end");
  EXPECT_EQ(SumOfOnes(NewGroup({0, 1, 2})), 3);
}

DIST_TEST(Passing, IsExplored, World(2).Explore(2)) {
  EXPECT_EQ(SumOfOnes(), 2);
}

TEST(Passing, Plainly) {
  std::puts("a plain test ran");
  EXPECT_EQ(std::getenv("WORLD_SIZE"), nullptr);
}

DIST_TEST(Failing, Assertion, World(4)) {
  std::puts("last words");
  ASSERT_NE(Rank(), 3);
  SumOfOnes();
}

DIST_TEST(Failing, Crash, World(4)) {
  if (Rank() == 2) raise(SIGSEGV);
  SumOfOnes();
}

// Gloo aborts on a size mismatch.
DIST_TEST(Failing, SizeMismatch, World(4)) {
  Sum(at::ones({Rank() < 2 ? 4 : 4000}));
}

// Gloo computes wrong numbers on a dtype mismatch.
DIST_TEST(Failing, DtypeMismatch, World(4)) {
  EXPECT_EQ(
      Sum(at::ones({1}, Rank() < 2 ? at::kFloat : at::kInt)).item<double>(), 4);
}

DIST_TEST(Failing, Deadlock, World(4)) {
  Rank() == 3 ? Sync() : static_cast<void>(SumOfOnes());
}

DIST_TEST(Failing, Timeout, World(4).Timeout(absl::Milliseconds(500))) {
  if (Rank() == 3) pause();
}

DIST_TEST(Failing, Drift, World(4)) { EXPECT_REPLICATED(Rank() / 2); }

DIST_TEST(Failing, Leak, World(2)) {
  if (Rank() == 1 && fork() == 0) pause();
}

// Passes a message round the ring twice. The first round makes the connections.
void PassRoundARing(bool all_send_first) {
  for (const bool sends_first : {Rank() == 0, Rank() == 0 || all_send_first}) {
    Tensors out = {at::ones({4})};
    Tensors in = {at::zeros({4})};
    if (sends_first) Group()->send(out, (Rank() + 1) % 4, 0)->wait();
    Group()->recv(in, (Rank() + 3) % 4, 0)->wait();
    if (!sends_first) Group()->send(out, (Rank() + 1) % 4, 0)->wait();
  }
}

DIST_TEST(OnNccl, InOrder, World(4).Backends(Backend::kNcclOnCpu)) {
  PassRoundARing(/*all_send_first=*/false);
}
DIST_TEST(OnNccl, AllSendFirst, World(4).Backends(Backend::kNcclOnCpu)) {
  PassRoundARing(/*all_send_first=*/true);
}

DIST_TEST(Serving, InAMesh, World(4).SameSeed()) {
  const Mesh mesh({{"dp", 2}, {"tp", 2}});
  const Batch inputs = {at::randn({2, 8})};
  const CallLog log;
  const at::Tensor sum =
      Sum(inputs[0][mesh.coordinate("dp")].clone(), mesh.group("dp"));
  EXPECT_THAT(log.calls(), testing::ElementsAre(IsCall("allreduce", 32, "dp")));
  EXPECT_OUTPUT_PARITY(sum, inputs,
                       [](const Batch& in) { return in[0].sum(0); });
  EXPECT_PARTITION({mesh.coordinate("dp")}, 2, mesh.group("dp"));
  EXPECT_THAT(GatherValues(Rank()), testing::ElementsAre(0, 1, 2, 3));
}

DIST_TEST(Serving, BesideAnIdleThread,
          World(2).FailsWith(FailureKind::kDeadlock,
                             {"in group \"renamed\""})) {
  const auto group = NewGroup({0, 1});
  group->setGroupName("renamed");
  std::thread([] { std::promise<void>().get_future().wait(); }).detach();
  Rank() == 1 ? Sync() : static_cast<void>(SumOfOnes(group));
}

DIST_TEST(Serving, WithAFaultAtEachCall,
          World(2)
              .Inject(Fault::FailCall(1, BeforeEachCall()))
              .FailsWith(FailureKind::kException, {"does not survive"})) {
  SumOfOnes();
}

DIST_TEST(Restarts, OfAllRanks, World(2).Then(3)) {
  const std::filesystem::path file = SharedDir() / "file";
  if (Phase() == 0 && Rank() == 1) std::ofstream(file) << 1;
  EXPECT_EQ(SumOfOnes(), 2 + Phase());
  EXPECT_TRUE(std::filesystem::exists(file));
}

DIST_TEST(Restarts, OfOneRank,
          World(2).Inject(Fault::Restart(1, AtPoint("p")))) {
  FaultPoint("p");
}

DIST_TEST(Endless, Work, World(4).Timeout(absl::Minutes(10))) {
  SumOfOnes();
  if (Rank() == 3) std::puts("under way");
  while (true) SumOfOnes();
}
DIST_TEST(Endless, NeverStarted, World(4)) {}

class Reused : public testing::TestWithParam<int> {
 protected:
  static void SetUpTestSuite() {
    if (Rank() == 0) std::puts("fresh ranks");
    pair = NewGroup({1, 2});
  }
  static void TearDownTestSuite() { pair.reset(); }

  static inline c10::intrusive_ptr<c10d::ProcessGroup> pair;
};
DIST_SUITE(Reused, World(4).ReuseRanks());
INSTANTIATE_TEST_SUITE_P(, Reused, testing::Range(0, 4));

TEST_P(Reused, Case) {
  static std::vector<double> first_draws;
  first_draws.push_back(at::rand({1}).item<double>());
  EXPECT_EQ(first_draws.back(), first_draws.front());
  EXPECT_LE(Store()->add("visits", 1), WorldSize());
  EXPECT_TRUE(std::filesystem::is_empty(SharedDir()));
  EXPECT_EQ(SumOfOnes(), 4);
  EXPECT_REPLICATED(GetParam(), pair);
  std::ofstream(SharedDir() / "file") << 1;
  if (const auto group = NewGroup({0, 3})) {
    EXPECT_EQ(SumOfOnes(group), 2);
  }
}

DIST_TEST(Spoilt, ByATimeout, World(2).ReuseRanks()) {
  Tensors values = {at::ones({1})};
  c10d::AllreduceOptions options;
  options.timeout = std::chrono::milliseconds(50);
  if (Rank() == 0) {
    EXPECT_THROW(Group()->allreduce(values, options)->wait(), std::exception);
  }
}
DIST_TEST(Spoilt, AfterThat, World(2).ReuseRanks()) {
  EXPECT_EQ(SumOfOnes(), 2);
}
DIST_TEST(Spoilt, ByAnUnansweredCall, World(2).ReuseRanks()) {
  if (Rank() == 0) SumOfOnes();
}
DIST_TEST(Spoilt, AfterThatToo, World(2).ReuseRanks()) {
  EXPECT_EQ(SumOfOnes(), 2);
}

}  // namespace
}  // namespace lockstep
