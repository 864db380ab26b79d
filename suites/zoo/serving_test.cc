// The bugs of inference, meshes, samplers and restarts.

#include <cstdint>
#include <fstream>
#include <vector>

#include "suites/zoo/zoo.h"

namespace lockstep::zoo {
namespace {

at::Tensor PlainLinear(const Batch& in) {
  return at::linear(in[0], in[1], in[2]);
}

Batch Bfloat16Layer() {
  const auto options = at::dtype(at::kBFloat16);
  return {at::randn({8, 64}, options), at::randn({16, 64}, options) / 8,
          at::randn({16}, options) / 8};
}

EXHIBIT(BiasAddedOnEveryRank, World(2).SameSeed(), kParity,
        "is 1 times inputs[2]") {
  const Batch in = Bfloat16Layer();
  const at::Tensor partial =
      at::linear(in[0].chunk(2, 1)[Rank()], in[1].chunk(2, 1)[Rank()]);
  EXPECT_OUTPUT_PARITY(Buggy() ? Sum(partial + in[2]) : Sum(partial) + in[2],
                       in, PlainLinear);
}

// The gather stacks the ranks' logits, and a reshape does not put them side by
// side.
EXHIBIT(GatheredLogitsReshaped, World(2).SameSeed(), kParity,
        "the output on ranks 0-1") {
  const Batch in = Bfloat16Layer();
  Tensors own = {
      at::linear(in[0], in[1].chunk(2)[Rank()], in[2].chunk(2)[Rank()])};
  const at::Tensor stacked = at::empty({2, 8, 8}, own[0].options());
  std::vector<Tensors> parts = {stacked.unbind()};
  Group()->allgather(parts, own)->wait();
  EXPECT_OUTPUT_PARITY(
      (Buggy() ? stacked : stacked.transpose(0, 1)).reshape({8, 16}), in,
      PlainLinear);
}

// Replicas have batches of different sizes.
EXHIBIT(ActivationsSummedAlongTheWrongAxis, World(4), kCollectiveMismatch,
        "in group \"dp\"") {
  const Mesh mesh({{"dp", 2}, {"tp", 2}});
  Tensors activations = {at::ones({1 + mesh.coordinate("dp"), 4})};
  mesh.group(Buggy() ? "dp" : "tp")->allreduce(activations)->wait();
}

EXHIBIT(GradientsSyncedInEveryMicroBatch, World(2), kAssertion,
        "allreduce float32[64] SUM (256 bytes", "StartSum") {
  const at::Tensor gradient = at::zeros({64});
  const CallLog log;
  for (int micro_batch = 0; micro_batch < 4; ++micro_batch)
    gradient.add_(Buggy() ? Sum(at::ones({64})) : at::ones({64}));
  if (!Buggy()) Sum(gradient);
  EXPECT_THAT(log.calls(),
              testing::ElementsAre(IsCall("allreduce", testing::Le(256))));
}

// Repeating rows evens the ranks out, and makes an evaluation count them twice.
EXHIBIT(EvaluationRowsPadded, World(3), kAssertion,
        "doubled: 0 on ranks 0-1; 1 on ranks 1-2") {
  constexpr int64_t kRows = 10;
  std::vector<int64_t> own;
  for (int64_t i = Rank(); i < (Buggy() ? 12 : kRows); i += WorldSize())
    own.push_back(i % kRows);
  EXPECT_PARTITION(own, kRows);
}

// The checkpoint counts each rank's rows, which means something else at another
// size.
EXHIBIT(ResumedAtTheWrongRow, World(2).Then(3), kAssertion,
        "this was in phase 1") {
  const auto checkpoint = SharedDir() / "checkpoint";
  int64_t first = 0;
  std::ifstream(checkpoint) >> first;
  if (Buggy()) first *= WorldSize();
  std::vector<int64_t> own;
  for (int64_t row = first + Rank(); row < first + 6; row += WorldSize())
    own.push_back(row - int64_t{6} * Phase());
  EXPECT_PARTITION(own, 6);
  if (Rank() == 0) std::ofstream(checkpoint) << (Buggy() ? std::ssize(own) : 6);
}

// The rank that comes back has its initial weights, and it is the root of the
// broadcast.
EXHIBIT(RestartedRankOverwritesTheWeights,
        World(2).Inject(Fault::Restart(0, AtPoint("trained"))), kAssertion,
        "injected: restart rank 0") {
  Tensors weights = {at::zeros({4})};
  if (Restarts() == 0) {
    weights[0] += Sum(at::ones({4}));
    Sync();
    FaultPoint("trained");
  }
  NewGroup({0, 1})->broadcast(weights, {.rootRank = Buggy() ? 0 : 1})->wait();
  EXPECT_THAT(weights[0], TensorEq(at::full({4}, 2.0F)));
}

// Trying the whole step again applies the update twice if the second call
// fails.
EXHIBIT(RetriedStepAppliedTwice,
        World(1).Inject(Fault::FailCall(kEachRank, BeforeEachCall())),
        kAssertion, "does not survive: fail a call of rank 0 before call 2") {
  const at::Tensor weight = at::zeros({1});
  for (bool done = false; !done;) {
    try {
      const at::Tensor gradient = Sum(at::ones({1}));
      if (Buggy()) weight.sub_(gradient);
      Sum(at::ones({1}));  // The metrics.
      if (!Buggy()) weight.sub_(gradient);
      done = true;
    } catch (const c10::DistBackendError& /*tried_again*/) {
      done = false;
    }
  }
  EXPECT_EQ(weight.item<float>(), -1);
}

// A key that is an address is the same only in ranks that were forked from one
// process.
EXHIBIT(KeyMadeFromAnAddress, World(2).Explore(1), kReplicaDrift,
        "the run with spawned ranks") {
  const at::Context* const registered = &at::globalContext();
  EXPECT_REPLICATED(Buggy() ? reinterpret_cast<uintptr_t>(registered) : 0);
}

}  // namespace
}  // namespace lockstep::zoo
