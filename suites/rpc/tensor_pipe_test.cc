// Real calls over TensorPipe, and the stock plugin that makes them.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <future>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/synchronization/notification.h"
#include "lockstep/train/tensor_pipe_plugin.h"
#include "suites/models/models.h"
#include "torch/csrc/distributed/c10d/FileStore.hpp"
#include "torch/optim/sgd.h"

// Unlike the host names of many machines, this does not resolve to 127.0.0.1.
const char* host_name = "127.0.0.2";

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int gethostname(char* name, size_t size) {
  std::snprintf(name, size, "%s", host_name);
  return 0;
}

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Handlers = std::map<std::string, Rpc::Handler>;

World WithRpc(const World& world) {
  return world.RunIf(BuiltWith(Feature::kRpc));
}

RpcMessage AddRank(const RpcMessage& request) {
  return {request.text + std::to_string(Rank()),
          {request.tensors.at(0) + Rank()}};
}

DIST_TEST(Calls, GoFromEveryRankToEveryRank, WithRpc(World(1, 3).NoGroup())) {
  // There are two rounds, because one store must serve several agents in turn.
  for (int round = 0; round < 2; ++round) {
    Rpc rpc(Store(), Rank(), WorldSize(), {{"add", AddRank}});
    const std::string text("a\0b", 3);
    for (int peer = 0; peer < WorldSize(); ++peer) {
      const at::Tensor sent = at::arange(6).view({2, 3}).t();
      std::future<RpcMessage> future = rpc.Call(peer, "add", {text, {sent}});
      const at::Tensor expected = sent + peer;
      sent.zero_();
      const RpcMessage reply = future.get();
      EXPECT_EQ(reply.text, text + std::to_string(peer));
      EXPECT_THAT(reply.tensors.at(0), TensorEq(expected));
    }
    rpc.Shutdown();
    EXPECT_THAT([&] { rpc.Call(0, "add"); },
                ThrowsMessage<c10::Error>(HasSubstr("after Shutdown()")));
  }
}

DIST_TEST(Calls, AreServedOnLoopbackByDefault, WithRpc(World(1).NoGroup())) {
  unsetenv("TP_SOCKET_IFNAME");
  const Rpc rpc(Store(), 0, 1, {});
  std::vector<uint32_t> listeners;
  for (int fd = 0; fd < 1024; ++fd) {
    int listens = 0;
    socklen_t size = sizeof(listens);
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 ||
        listens == 0)
      continue;
    sockaddr_in address = {};
    size = sizeof(address);
    getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size);
    listeners.push_back(ntohl(address.sin_addr.s_addr));
  }
  EXPECT_THAT(listeners, testing::ElementsAre(INADDR_LOOPBACK));
}

DIST_TEST(Calls, ToAnotherHostNeedAnInterface, WithRpc(World(2).NoGroup())) {
  unsetenv("TP_SOCKET_IFNAME");
  if (Rank() == 1) host_name = "127.0.0.3";
  EXPECT_THAT([] { Rpc(Store(), Rank(), 2, {}); },
              ThrowsMessage<c10::Error>(
                  HasSubstr("is on another host. Set TP_SOCKET_IFNAME")));
}

DIST_TEST(Calls, BringBackARemoteException, WithRpc(World(2).NoGroup())) {
  Rpc rpc(Store(), Rank(), 2,
          {{"throw",
            [](const RpcMessage& request) -> RpcMessage {
              throw std::range_error(request.text);
            }},
           {"odd", [](const RpcMessage&) -> RpcMessage {
              throw 7;
            }}});  // NOLINT(bugprone-std-exception-baseclass)
  if (Rank() == 0) {
    EXPECT_THAT(
        [&] { rpc.Call(1, "throw", {"no such row"}).get(); },
        ThrowsMessage<RpcError>(testing::StrEq(
            "the call of \"throw\" on rank 1 failed: it threw: no such row")));
    EXPECT_THAT([&] { rpc.Call(1, "odd").get(); },
                ThrowsMessage<RpcError>(HasSubstr("no std::exception")));
    EXPECT_THAT([&] { rpc.Call(1, "missing").get(); },
                ThrowsMessage<RpcError>(HasSubstr("no handler")));
    EXPECT_THAT([&] { rpc.Call(2, "throw"); },
                ThrowsMessage<c10::Error>(HasSubstr("no rank 2")));
  }
  rpc.Shutdown();
}

DIST_TEST(Calls, TimeOut, WithRpc(World(1).NoGroup())) {
  absl::Notification release;
  const auto hold = [&](const RpcMessage&) {
    release.WaitForNotification();
    return RpcMessage();
  };
  Rpc rpc(Store(), 0, 1, {{"hold", hold}}, absl::Milliseconds(50));
  EXPECT_THAT([&] { rpc.Call(0, "hold").get(); },
              ThrowsMessage<RpcError>(HasSubstr("timeout")));
  release.Notify();
}

DIST_TEST(Shutdown, DrainsPendingCalls, WithRpc(World(2).NoGroup())) {
  constexpr int kCalls = 200;
  std::atomic<int> served = 0;
  const auto serve = [&](const RpcMessage& request) {
    Store()->wait({"shutting down 0", "shutting down 1"});
    ++served;
    return request;
  };
  Rpc rpc(Store(), Rank(), 2, {{"serve", serve}});
  std::vector<std::future<RpcMessage>> pending(kCalls);
  for (int i = 0; i < kCalls; ++i)
    pending[i] =
        rpc.Call(1 - Rank(), "serve", {std::to_string(i), {at::ones({10000})}});
  EXPECT_EQ(served, 0);
  Store()->set("shutting down " + std::to_string(Rank()), "");
  rpc.Shutdown();

  EXPECT_EQ(served, kCalls);
  for (int i = 0; i < kCalls; ++i) {
    ASSERT_EQ(pending[i].wait_for(std::chrono::seconds(0)),
              std::future_status::ready);
    EXPECT_EQ(pending[i].get().text, std::to_string(i));
  }
}

// The peer runs in a separate launch, so that its death does not end the
// caller.
class DeadPeer : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, DeadPeer, testing::Values(0, 1),
                         testing::PrintToStringParamName());

DIST_TEST_P(DeadPeer, FailsPendingCallsLaterCallsAndShutdown,
            WithRpc(Parent())) {
  const int peer = GetParam();
  const auto open_store =
      +[](const std::filesystem::path& dir) -> c10::intrusive_ptr<c10d::Store> {
    return c10::make_intrusive<c10d::FileStore>(dir / "store",
                                                /*numWorkers=*/-1);
  };
  auto launch = Launcher({}).Start(
      [](const Worker&, decltype(open_store) open,
         const std::filesystem::path& dir, int rank) {
        const auto hold = [&](const RpcMessage&) -> RpcMessage {
          open(dir)->set("called", "");
          while (true) pause();
        };
        const Rpc rpc(open(dir), rank, 2, {{"hold", hold}});
        while (true) pause();
      },
      open_store, SharedDir(), peer);

  const auto store = open_store(SharedDir());
  Rpc rpc(store, 1 - peer, 2, {}, absl::InfiniteDuration());
  std::future<RpcMessage> pending = rpc.Call(peer, "hold");
  store->wait({"called"});
  launch.Kill(SIGKILL);

  const auto fails =
      ThrowsMessage<RpcError>(AllOf(HasSubstr("rank " + std::to_string(peer)),
                                    HasSubstr("connection closed")));
  EXPECT_THAT([&] { pending.get(); }, fails);
  EXPECT_THAT([&] { rpc.Call(peer, "hold").get(); }, fails);
  EXPECT_THAT([&] { rpc.Shutdown(); }, fails);
}

TrainerOptions WithStockPlugin(Strategy strategy) {
  return {.strategy = strategy,
          .sampler = {.batch_size = 2},
          .limits = {.epochs = 2},
          .checkpoint_dir = SharedDir(),
          .rpc_plugin = MakePortable<TensorPipePlugin>()};
}

// Only the main process may compute a loss.
class OnlyOnMain : public Regression {
  at::Tensor TrainingStep(const Batch& batch) override {
    EXPECT_EQ(DetectCluster()->rank, 0);
    return Regression::TrainingStep(batch);
  }
};

DIST_TEST(StockPlugin, MakesWorkersStepAndSave, WithRpc(World(1, 2, 3))) {
  const Portable<OnlyOnMain> model = NewModel<OnlyOnMain>();
  Trainer(WithStockPlugin(Strategy::kDdp), Group()).Fit(model, MakeData(6));
  const Weights expected = ReferenceFit(MakeData(6), {.batch_size = 2}, 2);
  ExpectSameWeights(model->GetWeights(), expected);
  ExpectSameWeights(
      ReadWeights(SharedDir() /
                  (Rank() == 0
                       ? "last.ckpt"
                       : "last.rank" + std::to_string(Rank()) + ".ckpt")),
      expected);
}

DIST_TEST(StockPlugin, LetsATestAndAnotherFitFollow, WithRpc(World(2))) {
  const Portable<Regression> model = NewModel();
  Trainer trainer(WithStockPlugin(Strategy::kDdp), Group());
  trainer.Fit(model, MakeData(6));
  const Metrics tested = trainer.Test(model, MakeData(3));
  EXPECT_THAT(tested.at("test_loss"),
              TensorNear(model->TrainingStep(MakeData(3))));
  trainer.limits().epochs = 3;
  trainer.Fit(model, MakeData(6));
  ExpectSameWeights(model->GetWeights(),
                    ReferenceFit(MakeData(6), {.batch_size = 2}, 3));
}

DIST_TEST(StockPlugin, WorksInLaunchedWorkers, WithRpc(Parent())) {
  TrainerOptions options = WithStockPlugin(Strategy::kDdpSpawn);
  options.devices = 2;
  const Portable<OnlyOnMain> model = NewModel<OnlyOnMain>();
  Trainer(options).Fit(model, MakeData(6));
  const Weights expected = ReferenceFit(MakeData(6), {.batch_size = 2}, 2);
  ExpectSameWeights(model->GetWeights(), expected);
  ExpectSameWeights(ReadWeights(SharedDir() / "last.rank1.ckpt"), expected);
}

DIST_TEST(StockPlugin, SendsItsWorkersNewOptions, WithRpc(World(2))) {
  TrainerOptions options = WithStockPlugin(Strategy::kDdp);
  options.callbacks = {
      Probe::At(Probe::kBatchEnd, [](TrainingRun& run, const Probe::Notes&) {
        auto& sgd = dynamic_cast<torch::optim::SGDOptions&>(
            run.optimizer->param_groups()[0].options());
        sgd.lr(sgd.lr() / 2).weight_decay(sgd.weight_decay() + 0.1);
      })};
  Trainer(options, Group()).Fit(NewModel(), MakeData(6));
  Sync();
  ExpectSameWeights(ReadWeights(SharedDir() / "last.rank1.ckpt"),
                    ReadWeights(SharedDir() / "last.ckpt"));
}

class CannotSaveOnWorkers : public Regression {
  Weights GetWeights() const override {
    if (DetectCluster()->rank == 1)
      throw std::runtime_error("the disk is full");
    return Regression::GetWeights();
  }
};

DIST_TEST(StockPlugin, BringsAWorkersExceptionToTheMainProcess,
          WithRpc(World(2))) {
  EXPECT_THAT(
      [] {
        Trainer(WithStockPlugin(Strategy::kDdp), Group())
            .Fit(NewModel<CannotSaveOnWorkers>(), MakeData(6));
      },
      ThrowsMessage<RpcError>(HasSubstr(
          Rank() == 0 ? "\"save\" on rank 1 failed: it threw: the disk is full"
                      : "did not shut down with rank 0")));
}

DIST_TEST(StockPlugin, LeavesTheBlameWithTheRankThatDied, WithRpc(Parent())) {
  TrainerOptions options = WithStockPlugin(Strategy::kDdpSpawn);
  options.devices = 2;
  options.callbacks = {
      Probe::At(Probe::kBatchEnd,
                [](TrainingRun&, const Probe::Notes&) { raise(SIGKILL); })};
  EXPECT_THAT([&] { Trainer(options).Fit(NewModel(), MakeData(6)); },
              ThrowsMessage<LaunchError>(
                  testing::StartsWith("rank 0 died of SIGKILL")));
}

}  // namespace
}  // namespace lockstep
