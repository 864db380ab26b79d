// What the checker does on every backend, with tensors on the rank's device.

#include <unistd.h>

#include "suites/checker/calls.h"
#include "suites/models/worlds.h"

namespace lockstep::checker_test {
namespace {

DIST_TEST(OnEachBackend, WorkIsObservedByAWaitOrAFuture, Everywhere(1, 2)) {
  const at::Tensor waited = RankValues({4});
  AllReduce(waited)->wait();
  EXPECT_THAT(waited, TensorEq(SumOfRankValues({4})));

  const auto future = AllReduce(RankValues({4}))->getFuture();
  future->waitAndThrow();
  EXPECT_THAT(future->value().toTensorVector().at(0),
              TensorEq(SumOfRankValues({4})));
  Group()->barrier()->wait();
}

DIST_TEST(OnEachBackend, DroppedWorkIsFound,
          Everywhere(1, 2).FailsWith(kUnwaitedWork)) {
  AllReduce(RankValues({4}));
}

DIST_TEST(OnEachBackend, AStridedViewIsRefused,
          Everywhere(1, 2).FailsWith(kStridedTensor)) {
  AllReduce(RankValues({4, 2}).select(1, 0))->wait();
}

DIST_TEST(OnEachBackend, AMismatchIsFound,
          Everywhere(2).FailsWith(kCollectiveMismatch)) {
  AllReduce(RankValues({1 + Rank()}))->wait();
}

DIST_TEST(OnEachBackend, ADeadlockAtSyncIsFound,
          Everywhere(2).FailsWith(kDeadlock)) {
  AllReduce(RankValues({4}))->wait();
  if (Rank() == 0) Sync();
}

// On NCCL, the call that never returns is the copy to the host.
DIST_TEST(OnEachBackend, AStuckRankIsReportedAndKilled,
          Everywhere(2)
              .Timeout(absl::Seconds(1))
              .FailsWith(kTimeout,
                         {"ranks 0-1 in the test body", "allreduce"})) {
  if (Rank() == 1) pause();
  const at::Tensor values = RankValues({4});
  AllReduce(values)->wait();
  values.cpu();
}

DIST_TEST(OnNccl, ASynchronousCallAndABatchNeedNoWaitOfTheirOwn,
          World::AllGpus()) {
  const auto backend = Group()->getDefaultBackend();
  Tensors alone = {RankValues({4})};
  backend->allreduce(alone, {.asyncOp = false});
  EXPECT_THAT(alone[0], TensorEq(SumOfRankValues({4})));

  Tensors batched = {RankValues({4})};
  backend->startCoalescing();
  backend->allreduce(batched);
  backend->endCoalescing()->wait();
  EXPECT_THAT(batched[0], TensorEq(SumOfRankValues({4})));
}

}  // namespace
}  // namespace lockstep::checker_test
