// The bugs that the checker catches.

#include <algorithm>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/parallel/ddp.h"
#include "suites/zoo/zoo.h"
#include "torch/nn/modules/linear.h"

namespace lockstep::zoo {
namespace {

// Lightning-AI/pytorch-lightning#20946
EXHIBIT(MetricsInAnotherOrder, Everywhere(3), kCollectiveMismatch,
        "they differ in the label", "\"accuracy\"", "\"loss\"") {
  // The metrics are in the order in which each rank first logged them.
  std::vector<std::pair<std::string, at::Tensor>> metrics = {
      {"loss", at::full({}, 2.0)}, {"accuracy", at::full({}, 0.5)}};
  if (Rank() == 1) std::swap(metrics[0], metrics[1]);

  if (!Buggy()) {
    std::ranges::sort(metrics, {}, [](const auto& each) { return each.first; });
  }
  for (const auto& [name, value] : metrics) {
    const CallLabel label(name);
    const auto mean = Sum(value.to(Device())).item<double>() / WorldSize();
    EXPECT_EQ(mean, name == "loss" ? 2.0 : 0.5);
  }
}

// modelscope/ms-swift#9551
EXHIBIT(DtypeFromLocalData, Everywhere(2), kCollectiveMismatch,
        "they differ in the dtype", "int32[]", "float32[]") {
  const std::vector<float> rewards(Rank() == 0 ? 3 : 0, 1.5);
  // Without samples, the total is the literal 0.
  at::Tensor total =
      rewards.empty() ? at::zeros({}, at::kInt) : at::tensor(rewards).sum();
  if (!Buggy()) total = total.to(at::kFloat);
  EXPECT_EQ(Sum(total.to(Device())).item<double>(), 4.5);
}

// pytorch/pytorch#156627
EXHIBIT(ShortLastBatch, World(3), kCollectiveMismatch,
        "they differ in the shape", "ranks 0-1  allgather  float32[4]",
        "rank  2    allgather  float32[2]") {
  constexpr int64_t kSamples = 10;
  constexpr int64_t kBatch = 4;
  const at::Tensor predictions = at::arange(kSamples, at::kFloat);
  Tensors own = {predictions.split(kBatch)[Rank()]};
  if (!Buggy()) own[0] = at::pad(own[0], {0, kBatch - own[0].size(0)});

  std::vector<Tensors> all(1);
  for (int rank = 0; rank < WorldSize(); ++rank) {
    all[0].push_back(at::empty_like(own[0]));
  }
  Group()->allgather(all, own)->wait();
  EXPECT_THAT(at::cat(all[0]).slice(0, 0, kSamples), TensorEq(predictions));
}

// pytorch/pytorch#33148
EXHIBIT(FewerBatches, World(2), kCollectiveMismatch, "rank 1  barrier",
        "rank 0  allreduce  float32[5] SUM", "calls_test.cc:") {
  DistributedDataParallel ddp(torch::nn::Linear(4, 1), Group());
  constexpr int kBatches = 7;
  const int used_batches =
      Buggy() ? kBatches : kBatches - kBatches % WorldSize();
  for (int batch = Rank(); batch < used_batches; batch += WorldSize()) {
    ddp.forward(at::full({2, 4}, batch + 1.0)).sum().backward();
  }
  Group()->barrier()->wait();  // Before the evaluation.
  EXPECT_REPLICATED(ddp.module().weight.grad());
}

// facebookresearch/fairscale#180
EXHIBIT(StepSkippedAfterAnOverflow, Everywhere(2), kCollectiveMismatch,
        "they differ in the kind of call", "last agreed: call 3, allreduce") {
  // Rank 0 owns the optimizer's state, and sends out the new weights.
  Tensors weights = {at::ones({4}, Device())};
  for (int step = 0; step < 3; ++step) {
    Sum(at::ones({}, Device()));  // The loss, for the log.
    const at::Tensor gradient =
        at::full({4}, Rank() == 1 && step == 1 ? 1e6 : 0.25)
            .to(Device(), at::kHalf);
    const at::Tensor overflows = gradient.isinf().sum();
    if (!Buggy()) Sum(overflows);
    if (overflows.item<int64_t>() > 0) continue;

    if (Rank() == 0) weights[0] -= gradient;
    Group()->broadcast(weights)->wait();
  }
  EXPECT_THAT(weights[0].cpu(), TensorEq(at::full({4}, 0.5)));
}

// pytorch/pytorch#11275
EXHIBIT_BY_BACKEND(AllSendBeforeTheyReceive,
                   World(3)
                       .FailsWith(FailureKind::kDeadlock,
                                  {"rank 0  waiting for rank 1  at send",
                                   "rank 2  waiting for rank 0"})
                       .FailsOn(AnyNccl(), FailureKind::kDeadlock,
                                {"ranks 0-2 will hang on NCCL"}),
                   World(3)) {
  const int next = (Rank() + 1) % WorldSize();
  const int previous = (Rank() + WorldSize() - 1) % WorldSize();
  Tensors activations = {RankValues({8})};
  Tensors incoming = {at::empty({8})};

  const bool sends_first = Buggy() || Rank() == 0;
  if (sends_first) Group()->send(activations, next, 0)->wait();
  Group()->recv(incoming, previous, 0)->wait();
  if (!sends_first) Group()->send(activations, next, 0)->wait();
  EXPECT_THAT(incoming[0], TensorEq(RankValues({8}, {}, previous)));
}

// OpenNMT/OpenNMT-py#2295
EXHIBIT(DividedBeforeTheReduceFinished, World(2), kBufferRace,
        "ranks 0-1 wrote to a buffer of a call in flight") {
  const at::Tensor gradient = RankValues({16});
  const WorkPtr work = StartSum(gradient);
  if (Buggy()) gradient.div_(WorldSize());
  work->wait();
  if (!Buggy()) gradient.div_(WorldSize());
  EXPECT_THAT(gradient, TensorEq(SumOfRankValues({16}) / WorldSize()));
}

// pytorch/pytorch#78514
EXHIBIT_BY_BACKEND(SendsHandleDropped,
                   World(2)
                       .FailsWith(FailureKind::kUnwaitedWork,
                                  {"rank 0 dropped the work",
                                   "send  float32[8] to rank 1, tag 0"})
                       .PassesOn(AnyNccl()),
                   World(2)) {
  Tensors message = {RankValues({8})};
  if (Rank() == 1) {
    Group()->recv(message, 0, 0)->wait();
    EXPECT_THAT(message[0], TensorEq(RankValues({8}, {}, 0)));
  } else if (Buggy()) {
    Group()->send(message, 1, 0);
  } else {
    Group()->send(message, 1, 0)->wait();
  }
}

// pytorch/pytorch#192920
EXHIBIT_BY_BACKEND(StridedViewBroadcast,
                   World(2)
                       .FailsWith(FailureKind::kStridedTensor,
                                  {"it is float32[4] with strides (3)"})
                       .FailsOn(AnyNccl(), FailureKind::kException,
                                {"Tensors must be contiguous"}),
                   World(2)) {
  const at::Tensor table = RankValues({4, 3});
  const at::Tensor column = table.select(1, 0);
  Tensors sent = {Buggy() ? column : column.contiguous()};
  Group()->broadcast(sent)->wait();
  if (!Buggy()) column.copy_(sent[0]);

  const at::Tensor expected = RankValues({4, 3});
  expected.select(1, 0).copy_(RankValues({4, 3}, {}, 0).select(1, 0));
  EXPECT_THAT(table, TensorEq(expected));
}

// Only rank 0 writes the checkpoint, on a thread, but gathering it needs all.
EXHIBIT(BackgroundSaveOnOneRank, World(2), kDeadlock, "waiting for rank 1") {
  std::future<at::Tensor> saved;
  if (Rank() == 0 || !Buggy())
    saved = std::async(std::launch::async, Sum, at::ones({4}));
  if (saved.valid()) saved.get();
  Sync();
}

}  // namespace
}  // namespace lockstep::zoo
