// Tests on real Gloo that fail on purpose, on a host whose name is unknown.

#include <dlfcn.h>
#include <netdb.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "lockstep/torch.h"
#include "torch/nn/modules/linear.h"

// Stands in for a resolver that knows no name, so that none is ever looked up.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* host, const char* service,
                           const addrinfo* hints, addrinfo** result) {
  if (host != nullptr && std::strcmp(host, "127.0.0.1") != 0) {
    std::printf("asked to resolve %s\n", host);
    return EAI_NONAME;
  }
  const auto real =
      reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"));
  return real(host, service, hints, result);
}

namespace {

using lockstep::Group;
using lockstep::Rank;
using lockstep::World;

void SumGradients() {
  std::vector<at::Tensor> values = {at::ones({4})};
  Group()->allreduce(values)->wait();
}

DIST_TEST(Gloo, FailsWhilePeersWait, World(3)) {
  ASSERT_NE(Rank(), 1);
  SumGradients();
}

DIST_TEST(Gloo, ThrowsWhilePeersWait, World(2)) {
  if (Rank() == 1) at::ones({2}).add(at::ones({3}));
  SumGradients();
}

DIST_TEST(Gloo, KilledWhilePeersWait, World(3)) {
  if (Rank() == 1) raise(SIGKILL);
  SumGradients();
}

DIST_TEST(Gloo, ExitsWhilePeersWait, World(2)) {
  if (Rank() == 1) std::exit(0);
  EXPECT_NO_THROW(SumGradients());
}

DIST_TEST(Gloo, SkipsWhilePeersWait, World(2)) {
  if (Rank() == 1) GTEST_SKIP();
  SumGradients();
}

DIST_TEST(Gloo, CrashesAfterTheLastBarrier, World(2)) {
  Group()->barrier()->wait();
  if (Rank() == 1) raise(SIGSEGV);
}

DIST_TEST(Gloo, Hangs, World(2).Timeout(absl::Seconds(1))) {
  SumGradients();
  if (Rank() == 0) SumGradients();
  if (Rank() == 1) pause();
}

DIST_TEST(Recovery, OfTheFirstCallOnly,
          World(2).Inject(lockstep::Fault::FailCall(
              lockstep::kEachRank, lockstep::BeforeEachCall()))) {
  try {
    SumGradients();
  } catch (const c10::DistBackendError&) {
    SumGradients();
  }
  SumGradients();
}

DIST_TEST(Gloo, Stalls, World(2)) {
  if (Rank() == 1) {
    std::thread([] {
      pthread_setname_np(pthread_self(), "loader");
      pause();
    }).join();
  }
  SumGradients();
}

DIST_TEST(Checker, Mismatch, World(4)) {
  SumGradients();
  if (Rank() == 1) Group()->barrier()->wait();
  SumGradients();
}

DIST_TEST(Checker, Deadlock, World(2)) {
  if (Rank() == 0) SumGradients();
}

DIST_TEST(Checker, ShapesThatGlooTakes, World(2)) {
  std::vector<at::Tensor> values = {at::ones({1 + Rank(), 2 - Rank()})};
  const lockstep::CallLabel label("<&\xff\n]]>");
  Group()->allreduce(values)->wait();
}

DIST_TEST(Checker, IsBypassed, World(2)) {
  lockstep::Unwrap(Group()->getDefaultBackend())->barrier()->wait();
}

DIST_TEST(Checker, IsToFindOne,
          World(2).FailsWith(lockstep::FailureKind::kDeadlock)) {
  if (Rank() == 0) SumGradients();
}

DIST_TEST(Gloo, WaitsToBeKilled, World(2)) {
  at::ones({64, 64}).mm(at::ones({64, 64}));
  SumGradients();
  std::printf("waiting %d\n", Rank());
  pause();
}

class BarrierInTearDown : public testing::Test {
  void TearDown() override { Group()->barrier()->wait(); }
};

DIST_TEST_F(BarrierInTearDown, PairsWithOneOfTheBody, World(2)) {
  ASSERT_NE(Rank(), 1);
  Group()->barrier()->wait();
}

DIST_TEST(Gloo, DisagreesOnASubgroup, World(3)) {
  lockstep::NewGroup({0, Rank() == 2 ? 2 : 1});
}

DIST_TEST(Gloo, Drifts, World(3)) {
  const at::Tensor weight = at::arange(4.0);
  for (int step = 0; step < 2; ++step) {
    if (Rank() == 1) weight[2] += 0.5;
    EXPECT_REPLICATED(weight) << "step " << step;
  }
}

DIST_TEST(Gloo, FailsWhilePeersCheck, World(3)) {
  ASSERT_NE(Rank(), 1);
  EXPECT_REPLICATED(1, {1, 2});
}

DIST_TEST(Gloo, SumsWhereItShouldAverage, World(2)) {
  using torch::nn::Linear;
  const auto loss = [](Linear& model, const lockstep::Batch& batch) {
    return model(batch[0]).square().mean();
  };
  ASSERT_PARITY([] { return Linear(2, 2); }, {at::rand({4, 2})}, loss,
                [&](Linear& model, const lockstep::Batch& batch) {
                  const at::Tensor own = loss(model, lockstep::OwnRows(batch));
                  own.backward();
                  for (const at::Tensor& parameter : model->parameters()) {
                    std::vector<at::Tensor> gradients = {parameter.grad()};
                    Group()->allreduce(gradients)->wait();
                  }
                  return own;
                });
  ADD_FAILURE() << "not reached";
}

DIST_TEST(AnyBackend, BothReceiveFirst,
          World(2).Backends(lockstep::Backend::kGloo,
                            lockstep::Backend::kNccl)) {
  std::vector<at::Tensor> own = {at::ones({4})};
  std::vector<at::Tensor> theirs = {at::zeros({4})};
  const auto received = Group()->recv(theirs, 1 - Rank(), 0);
  Group()->send(own, 1 - Rank(), 0)->wait();
  received->wait();
}
DIST_TEST(AnyBackend, KeepsItsSizes, World(1, 2)) { SumGradients(); }
DIST_TEST(AnyBackend, HasNoGroup, World(2).NoGroup()) {}
DIST_TEST(AnyBackend, KeepsItsRequirements,
          World(2).RunIf(lockstep::Standalone())) {}

DIST_TEST(Last, Passes, World(2)) { SumGradients(); }

DIST_TEST(Timeline, EndsInAMismatch, World(2)) {
  std::vector<at::Tensor> values = {at::ones({4})};
  Group()->allreduce(values)->wait();
  (Rank() == 0 ? Group()->send(values, 1, 0) : Group()->recv(values, 0, 0))
      ->wait();
  values = {at::ones({1 + Rank()})};
  Group()->allreduce(values)->wait();
}

}  // namespace
