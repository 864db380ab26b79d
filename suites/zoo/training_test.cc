// The bugs that raise no error, and that parity and replica checks catch.

#include <string>

#include "lockstep/parallel/ddp.h"
#include "lockstep/parallel/gather.h"
#include "lockstep/parallel/sharded.h"
#include "lockstep/parallel/tie_weights.h"
#include "suites/zoo/zoo.h"
#include "torch/nn/modules/linear.h"
#include "torch/nn/modules/normalization.h"
#include "torch/nn/utils/clip_grad.h"
#include "torch/optim/sgd.h"
#include "torch/serialize.h"

namespace lockstep::zoo {
namespace {

using torch::nn::Linear;

Linear NewLinear() { return Linear(4, 4); }

Batch NewBatch() { return {at::randn({8, 4}), at::randn({8, 4})}; }

at::Tensor Mse(Linear& model, const Batch& batch) {
  return at::mse_loss(model(batch[0]), batch[1]);
}

void AverageGradients(const torch::nn::Module& model) {
  for (const at::Tensor& each : model.parameters()) {
    Sum(each.grad()).div_(WorldSize());
  }
}

at::Tensor Backward(const at::Tensor& loss) {
  loss.backward();
  return loss;
}

// In this loss, each query should select its own key among all keys. `first` is
// the index of the key for query 0.
at::Tensor Contrast(const at::Tensor& queries, const at::Tensor& keys,
                    int64_t first) {
  return at::cross_entropy_loss(queries.mm(keys.t()),
                                at::arange(queries.size(0)) + first);
}

at::Tensor WholeContrast(Linear& model, const Batch& batch) {
  return Contrast(model(batch[0]), model(batch[1]), 0);
}

// lightly-ai/lightly#1528
EXHIBIT(GatherKeepsOnlyTheLocalGradient, World(2), kParity,
        "the gradient of \"weight\"", "The loss agrees") {
  const auto step = [](Linear& model, const Batch& batch) {
    const Batch own = OwnRows(batch);
    const at::Tensor keys = GatherAndConcat(
        model(own[1]), Buggy() ? Backprop::kLocal : Backprop::kGlobal, Group());
    const at::Tensor loss =
        Backward(Contrast(model(own[0]), keys, Rank() * own[0].size(0)));
    AverageGradients(*model);
    return loss;
  };
  EXPECT_PARITY(NewLinear, NewBatch(), WholeContrast, step);
}

// mlfoundations/open_clip#616
EXHIBIT(GradientsOffByTheWorldSize, World(4), kParity, "(factor 1/W)") {
  // Every rank computes the whole loss, and each gradient is part of the whole.
  const auto step = [](Linear& model, const Batch& batch) {
    const auto all = [&](const at::Tensor& rows) {
      return GatherAndConcat(model(rows), Backprop::kLocal, Group());
    };
    const Batch own = OwnRows(batch);
    const at::Tensor queries = all(own[0]);
    const at::Tensor loss = Contrast(queries, all(own[1]), 0);
    (Buggy() ? loss : loss * WorldSize()).backward();
    AverageGradients(*model);
    return loss;
  };
  EXPECT_PARITY(NewLinear, NewBatch(), WholeContrast, step);
}

// huggingface/transformers#34242
EXHIBIT(MeanOfMeansOverUnequalCounts, World(2), kParity, "mean loss differs") {
  constexpr int64_t kPadding = -100;
  const Batch tokens = {
      at::randn({8, 4}),
      at::tensor({0, 1, 2, 3, 1, -100, -100, -100}, at::kLong)};
  const auto mean = [](Linear& model, const Batch& batch) {
    return at::cross_entropy_loss(model(batch[0]), batch[1]);
  };
  const auto step = [&](Linear& model, const Batch& batch) {
    const Batch own = OwnRows(batch);
    at::Tensor loss = mean(model, own);
    if (!Buggy()) {
      const at::Tensor count = own[1].ne(kPadding).sum();
      loss = loss * count * WorldSize() / Sum(count.clone());
    }
    loss.backward();
    AverageGradients(*model);
    return loss;
  };
  EXPECT_PARITY(NewLinear, tokens, mean, step);
}

// deepspeedai/DeepSpeed#6550
EXHIBIT(AccumulationLosesMicroBatches, World(2), kParity, "the gradient of",
        "The loss agrees") {
  constexpr int kMicroBatches = 2;
  const auto step = [](Linear& model, const Batch& batch) {
    const Batch own = OwnRows(batch);
    const Tensors parameters = model->parameters();
    Tensors kept(parameters.size());
    at::Tensor total = at::zeros({});
    for (int i = 0; i < kMicroBatches; ++i) {
      model->zero_grad();
      total += Backward(Mse(model, {own[0].chunk(kMicroBatches)[i],
                                    own[1].chunk(kMicroBatches)[i]}) /
                        kMicroBatches)
                   .detach();
      // Gradients are moved aside after each backward, as for an offload.
      for (size_t j = 0; j < kept.size(); ++j) {
        const at::Tensor& gradient = parameters[j].grad();
        kept[j] = i == 0 || Buggy() ? gradient.clone() : kept[j] + gradient;
      }
    }
    for (size_t j = 0; j < kept.size(); ++j)
      parameters[j].grad().copy_(kept[j]);
    AverageGradients(*model);
    return total;
  };
  EXPECT_PARITY(NewLinear, NewBatch(), Mse, step);
}

// pytorch/pytorch#72548
EXHIBIT(ClippedByTheShardsNorm, World(2), kParity, "the gradient of") {
  constexpr double kMaxNorm = 0.1;
  const auto clip = [](torch::nn::Module& model) {
    torch::nn::utils::clip_grad_norm_(model.parameters(), kMaxNorm);
  };
  const auto set_up = [&](Linear& model) {
    Sharded unit(model, Group());
    const auto step = [=](const Batch& batch) mutable {
      const Batch own = OwnRows(batch);
      const at::Tensor loss = Backward(at::mse_loss(unit(own[0]), own[1]));
      if (Buggy()) {
        clip(*unit);
      } else {
        ClipGradNorm(*unit, kMaxNorm);
      }
      return loss;
    };
    return Scheme{.step = step, .model = unit.ptr()};
  };
  EXPECT_PARITY(NewLinear, NewBatch(), Mse, set_up, {.after_backward = clip});
}

// bigscience-workshop/Megatron-DeepSpeed#271
EXHIBIT(LayerNormsDriftApart, Everywhere(2), kReplicaDrift, "norm.weight") {
  at::manual_seed(Seed());
  // Each rank has the whole norm, and its own columns of the layer after it.
  torch::nn::LayerNorm norm(std::vector<int64_t>{4});
  norm->to(Device());
  const at::Tensor columns =
      at::randn({4, 8}).to(Device()).chunk(WorldSize(), 1)[Rank()];
  torch::optim::SGD optimizer(norm->parameters(), 0.1);
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    norm(at::randn({8, 4}).to(Device())).mm(columns).square().sum().backward();
    AverageGradients(*norm);
    // Only rank 0 counts the replicas toward the norm. All must be clipped.
    if (Rank() == 0 || !Buggy()) {
      torch::nn::utils::clip_grad_norm_(norm->parameters(), 1.0);
    }
    optimizer.step();
  }
  EXPECT_REPLICATED(norm);
}

// kohya-ss/sd-scripts#924
EXHIBIT(GradientSyncBypassed, Everywhere(2), kReplicaDrift, "model.weight") {
  Linear model = NewLinear();
  model->to(Device());
  DistributedDataParallel ddp(model, Group());
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    Batch own = OwnRows(NewBatch());
    for (at::Tensor& each : own) each = each.to(Device());
    at::mse_loss(Buggy() ? model(own[0]) : ddp.forward(own[0]), own[1])
        .backward();
    optimizer.step();
  }
  EXPECT_REPLICATED(model);
}

struct AutoencoderImpl : torch::nn::Module {
  AutoencoderImpl()
      : encode(register_module("encode", NewLinear())),
        decode(register_module("decode", NewLinear())) {
    TieWeights(*this, decode->weight, encode->weight);
  }
  at::Tensor forward(const at::Tensor& input) {
    return decode(encode(input).tanh());
  }

  Linear encode;
  Linear decode;
};
TORCH_MODULE(Autoencoder);

// Modalities/modalities#357
EXHIBIT(ShardingUntiesWeights, World(2), kParity, "\"encode.weight\"") {
  const auto loss = [](auto& model, const Batch& batch) {
    return at::mse_loss(model(batch[0]), batch[1]);
  };
  const auto set_up = [&](Autoencoder& model) {
    // Each layer is given fresh memory before the model is sharded.
    if (Buggy()) {
      model->decode->weight =
          model->decode->weight.detach().clone().requires_grad_();
    }
    Sharded unit(model, Group());
    return Scheme{.step =
                      [=](const Batch& batch) mutable {
                        return Backward(loss(unit, OwnRows(batch)));
                      },
                  .model = unit.ptr()};
  };
  EXPECT_PARITY([] { return Autoencoder(); }, NewBatch(), loss, set_up);
}

// huggingface/transformers#31412
EXHIBIT(TheSameDropoutMaskOnEveryRank, World(3), kAssertion,
        "mask must differ between ranks") {
  at::manual_seed(Seed());  // So that all ranks begin with the same model.
  const Linear model = NewLinear();
  if (!Buggy()) at::manual_seed(Seed() + 1 + Rank());

  const at::Tensor mask = at::dropout(at::ones({256}), 0.5, /*train=*/true);
  EXPECT_REPLICATED(model);
  EXPECT_DISTINCT(mask);
}

// Each process seeds itself, so the replicas start with different weights.
EXHIBIT(NoInitialBroadcast, World(2), kReplicaDrift, "unseeded generators") {
  const Linear model = NewLinear();
  for (const at::Tensor& each : model->parameters()) {
    Tensors tensors = {each.detach()};
    if (!Buggy()) Group()->broadcast(tensors)->wait();
  }
  EXPECT_REPLICATED(model);
}

// Each rank takes its share from a different shuffle, so some rows are lost and
// others are duplicated.
EXHIBIT(UnseededShuffle, World(2), kAssertion, "unseeded generators") {
  constexpr int64_t kRows = 64;
  if (!Buggy()) at::manual_seed(Seed());
  const at::Tensor own = OwnRows({at::randperm(kRows)})[0];
  const at::Tensor seen = Sum(own.bincount({}, kRows));
  EXPECT_THAT(seen, TensorEq(at::ones({kRows}, at::kLong)));
}

// The ranks of a split model each continue from a different sampled token.
EXHIBIT(SampledTokenNeverBroadcast, World(2), kReplicaDrift, "token") {
  Tensors token = {at::ones({1 << 16}).multinomial(4)};
  if (!Buggy()) Group()->broadcast(token)->wait();
  EXPECT_REPLICATED(token);
}

// radixark/miles#3187
EXHIBIT(OnlyRankZerosRandomStateSaved, World(2), kAssertion, "rank 1 failed",
        "resumed") {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(Seed() + Rank());
  const auto train = [](at::Tensor weight) {
    for (int step = 0; step < 2; ++step) {
      weight = weight - 0.1 * at::dropout(weight, 0.5, /*train=*/true);
    }
    return weight;
  };
  const int owner = Buggy() ? 0 : Rank();
  const std::string file = SharedDir() / ("random" + std::to_string(owner));

  const at::Tensor saved = train(at::ones({256}));
  if (Rank() == owner) torch::save(generator.get_state(), file);
  const at::Tensor uninterrupted = train(saved);
  Sync();

  at::Tensor state;
  torch::load(state, file);
  generator.set_state(state);
  const at::Tensor resumed = train(saved);
  EXPECT_THAT(resumed, TensorEq(uninterrupted));
}

}  // namespace
}  // namespace lockstep::zoo
