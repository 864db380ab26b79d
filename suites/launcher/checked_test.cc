// What the checker finds in launched workers, and launches that are dropped.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/expect/internal/failure_of.h"
#include "suites/models/launches.h"

namespace lockstep {
namespace {

using enum FailureKind;
using Tensors = std::vector<at::Tensor>;

class Workers : public EachStartMethod {
 protected:
  static World Find(FailureKind kind, std::vector<std::string> texts) {
    return Parent(GetParam()).FailsWith(kind, std::move(texts));
  }
};
LOCKSTEP_LAUNCHING_SUITE(Workers);

c10::intrusive_ptr<c10d::Work> Sum(const Worker& worker,
                                   const at::Tensor& tensor = at::ones({4})) {
  Tensors tensors = {tensor};
  return worker.group()->allreduce(tensors);
}

void Disagree(const Worker& worker) {
  Sum(worker, at::ones({1 + worker.rank()}))->wait();
}

DIST_TEST_P(Workers, ThatDisagree,
            Find(kCollectiveMismatch,
                 {"in a launch, ranks disagree about call 1",
                  "rank 1  allreduce  float32[2]", "checked_test.cc:"})) {
  On(2).Run(Disagree);
}

DIST_TEST_P(Workers, ThatDisagreeFailATestThatCatchesTheError,
            Find(kCollectiveMismatch, {})) {
  EXPECT_THROW(On(2).Run(Disagree), LaunchError);
}

DIST_TEST_P(Workers, ThatDisagreeOnAThreadHaveNoOtherCause,
            Find(kCollectiveMismatch, {})) {
  On(2).Run([](const Worker& worker) {
    std::thread([&] { Disagree(worker); }).join();
  });
}

DIST_TEST_P(Workers, ThatRewordTheRefusalHaveNoOtherCause,
            Find(kCollectiveMismatch, {})) {
  On(2).Run([](const Worker& worker) {
    try {
      Disagree(worker);
    } catch (const std::exception&) {
      throw std::runtime_error("the step failed");
    }
  });
}

TEST(APlainTest, HasItsWorkersChecked) {
  EXPECT_THAT(internal::FailureOf([] {
                EXPECT_THROW(Launcher({.ranks = 2}).Run(Disagree), LaunchError);
              }),
              internal::Reports("collective-mismatch: in a launch"));
}

DIST_TEST_P(Workers, ThatReadEarly, Find(kBufferRace, {"aten::sum"})) {
  On(2).Run([](const Worker& worker) {
    const at::Tensor tensor = at::ones({4});
    const auto work = Sum(worker, tensor);
    tensor.sum();
    work->wait();
  });
}

DIST_TEST_P(Workers, ThatDropWork, Find(kUnwaitedWork, {})) {
  On(2).Run([](const Worker& worker) { Sum(worker); });
}

DIST_TEST_P(Workers, WhoseCallbackFails, Find(kAssertion, {"too late"})) {
  On(2).Run([](const Worker& worker) {
    Sum(worker, at::ones({1 << 20}))
        ->getFuture()
        ->addCallback([](c10::ivalue::Future&) {
          EXPECT_NE(std::getenv("RANK"), std::string("1")) << "too late";
        });
  });
}

DIST_TEST_P(Workers, ThatWaitForEachOther,
            Find(kDeadlock, {"rank 0  waiting for rank 1  at recv"})) {
  On(2).Run([](const Worker& worker) {
    Tensors tensors = {at::ones({4})};
    worker.group()->recv(tensors, 1 - worker.rank(), 0)->wait();
  });
}

void ExchangeOnNccl(const Worker& worker, bool both_send_first) {
  const auto backend = MakeNcclOnCpu(worker.store(), worker.rank(), 2);
  const int peer = 1 - worker.rank();
  const auto exchange = [&](bool sends_first) {
    Tensors out = {at::ones({4})};
    Tensors in = {at::zeros({4})};
    if (sends_first) backend->send(out, peer, 0);
    backend->recv(in, peer, 0)->wait();
    if (!sends_first) backend->send(out, peer, 0);
    EXPECT_THAT(in[0], TensorEq(out[0]));
  };
  exchange(worker.rank() == 0);
  exchange(worker.rank() == 0 || both_send_first);
}

DIST_TEST_P(Workers, ThatMayHangOnNccl,
            Find(kDeadlock, {"in a launch, ranks 0-1 may hang on NCCL"})) {
  On(2).Run(ExchangeOnNccl, /*both_send_first=*/true);
}

TEST_P(Workers, ThatKeepNcclsRulesPass) {
  On(2).Run(ExchangeOnNccl, /*both_send_first=*/false);
}

TEST_P(Workers, MayDropWorkAsTheyThrow) {
  EXPECT_THROW(On(2).Run([](const Worker& worker) {
    const auto work = Sum(worker);
    throw std::runtime_error("no more batches");
  }),
               LaunchError);
}

// Starts a launch of one rank, and returns once its worker has exited. Before
// the worker runs `action` it is sent signal 0, which must not count as a
// request to end it.
Launch<void> StartAndAwaitEnd(const Launcher& launcher, void (*action)()) {
  const at::Tensor pid = at::zeros({}, at::kInt);
  const at::Tensor go = at::zeros({}, at::kBool);
  Launch<void> launch = launcher.Start(
      [](const Worker&, const at::Tensor& pid, const at::Tensor& go,
         void (*action)()) {
        pid.fill_(getpid());
        while (!go.item<bool>()) std::this_thread::yield();
        action();
      },
      pid, go, action);
  launch.Kill(0);
  go.fill_(true);
  while (pid.item<int>() == 0 || kill(pid.item<int>(), 0) == 0)
    std::this_thread::yield();
  return launch;
}

DIST_TEST_P(Workers, ThatCrashedInADroppedLaunch,
            Find(kCrash, {"without Wait()", "rank 0 died of SIGABRT"})) {
  const auto launch = StartAndAwaitEnd(On(1), std::abort);
}

DIST_TEST_P(Workers, ThatThrewBeforeTheirLaunchWasKilledAndDropped,
            Find(kException, {"without Wait()", "no such row"})) {
  StartAndAwaitEnd(On(1), [] {
    throw std::out_of_range("no such row");
  }).Kill(SIGKILL);
}

}  // namespace
}  // namespace lockstep
