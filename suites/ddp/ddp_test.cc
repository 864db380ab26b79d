#include "lockstep/parallel/ddp.h"

#include <functional>
#include <memory>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/parallel/gather.h"
#include "suites/models/models.h"
#include "suites/models/worlds.h"
#include "torch/csrc/autograd/autograd.h"
#include "torch/nn/modules/batchnorm.h"
#include "torch/nn/modules/embedding.h"
#include "torch/serialize.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

template <typename Model = Regression>
std::shared_ptr<Model> OnDevice() {
  const std::shared_ptr<Model> model = NewModel<Model>().ptr();
  model->to(Device());
  return model;
}

// Any rank can make any rank's batch.
at::Tensor InputOf(int rank, int step = 0) {
  return (MakeData(3)[0] * (rank + 1) + step).to(Device());
}

at::Tensor Loss(const at::Tensor& output) { return output.square().mean(); }

// Compares the gradients of `model` with those of the mean over the ranks of
// loss(reference, rank), where the reference is a new model.
template <typename Model, typename LossOfRank>
void ExpectMeanGradients(const Model& model, LossOfRank loss) {
  const std::shared_ptr<Model> reference = OnDevice<Model>();
  for (int rank = 0; rank < WorldSize(); ++rank)
    (loss(*reference, rank) / WorldSize()).backward();
  for (const auto& item : reference->named_parameters()) {
    const at::Tensor actual = model.named_parameters()[item.key()].grad();
    ASSERT_EQ(actual.defined(), item->grad().defined()) << item.key();
    if (actual.defined()) {
      EXPECT_THAT(actual.to_dense(), TensorNear(item->grad().to_dense()))
          << item.key();
    }
  }
}

DIST_TEST(Ddp, StartsAllRanksFromTheFirstsValues, Everywhere(1, 3)) {
  const auto model = OnDevice<TiedNet>();
  for (const auto& [name, tensor] : model->GetWeights()) tensor.add_(Rank());
  const DistributedDataParallel ddp(model, Group());
  ExpectSameWeights(model->GetWeights(), NewModel<TiedNet>()->GetWeights());
}

DIST_TEST(Ddp, AveragesGradientsWhateverTheBuckets, Everywhere(1, 2, 3)) {
  const auto model = OnDevice();
  for (const int64_t bucket_bytes : {1, 200, 1 << 20}) {
    DistributedDataParallel ddp(model, Group(), {.bucket_bytes = bucket_bytes});
    // The second step runs on rebuilt buckets.
    for (int step = 0; step < 3; ++step) {
      model->zero_grad(/*set_to_none=*/step != 2);
      Loss(ddp.forward(InputOf(Rank(), step))).backward();
      ExpectMeanGradients(*model, [&](Regression& own, int rank) {
        return Loss(own.forward(InputOf(rank, step)));
      });
    }
  }
}

DIST_TEST(Ddp, ReducesOneBucketAtATime, World(2)) {
  const auto allreduces_in_backward = [](int64_t bucket_bytes) {
    DistributedDataParallel ddp(OnDevice(), Group(),
                                {.bucket_bytes = bucket_bytes});
    Loss(ddp.forward(InputOf(Rank()))).backward();
    const at::Tensor loss = Loss(ddp.forward(InputOf(Rank())));
    const uint64_t before =
        Group()->getDefaultBackend()->getSequenceNumberForGroup();
    loss.backward();
    return Group()->getDefaultBackend()->getSequenceNumberForGroup() - before;
  };
  EXPECT_EQ(allreduces_in_backward(1), 4);
  EXPECT_EQ(allreduces_in_backward(1 << 20), 1);
}

DIST_TEST(Ddp, SumsBothUsesOfATiedWeight, Everywhere(2)) {
  const auto model = OnDevice<TiedNet>();
  DistributedDataParallel ddp(model, Group());
  Loss(ddp.forward(InputOf(Rank()).to(at::kFloat))).backward();
  ExpectMeanGradients(*model, [](TiedNet& own, int rank) {
    return Loss(own.forward(InputOf(rank).to(at::kFloat)));
  });
}

DIST_TEST(Ddp, AccumulatesWithoutSync, Everywhere(2, 3)) {
  const auto model = OnDevice();
  DistributedDataParallel ddp(model, Group());
  for (int round = 0; round < 2; ++round) {
    model->zero_grad();
    {
      const auto no_sync = ddp.NoSync();
      for (const int step : {0, 1})
        Loss(ddp.forward(InputOf(Rank(), step))).backward();
    }
    const auto so_far =
        GatherTensor(model->hidden->weight.grad(), Backprop::kNone, Group());
    EXPECT_THAT(so_far[0], Not(TensorNear(so_far[1])));

    Loss(ddp.forward(InputOf(Rank(), 2))).backward();
    ExpectMeanGradients(*model, [](Regression& own, int rank) {
      return Loss(own.forward(InputOf(rank, 0))) +
             Loss(own.forward(InputOf(rank, 1))) +
             Loss(own.forward(InputOf(rank, 2)));
    });
  }
}

// Rank r uses only head r.
class Heads : public torch::nn::Module {
 public:
  Heads() {
    for (int i = 0; i < 3; ++i)
      heads.push_back(
          register_module("head" + std::to_string(i), torch::nn::Linear(4, 2)));
    Module::to(at::kDouble);
  }
  at::Tensor forward(int rank) { return heads[rank](InputOf(rank)); }

  std::vector<torch::nn::Linear> heads;
};

DIST_TEST(Ddp, FindsParametersThatSomeOrAllRanksLeaveOut, Everywhere(2)) {
  const auto model = OnDevice<Heads>();
  DistributedDataParallel ddp(model, Group(), {.find_unused_parameters = true});
  for (int step = 0; step < 2; ++step) {
    model->zero_grad();
    Loss(ddp.forward(Rank())).backward();
    ExpectMeanGradients(
        *model, [](Heads& own, int rank) { return Loss(own.forward(rank)); });
  }
}

DIST_TEST(Ddp, NamesAnUnusedParameterInTheSameBackward, Everywhere(2)) {
  DistributedDataParallel ddp(OnDevice<Heads>(), Group());
  const at::Tensor loss = Loss(ddp.forward(1));
  EXPECT_THAT([&] { loss.backward(); },
              ThrowsMessage<c10::Error>(AllOf(
                  HasSubstr("did not reach \"head0.weight\", \"head0.bias\", "
                            "\"head2.weight\", \"head2.bias\"."),
                  HasSubstr("find_unused_parameters"))));
}

DIST_TEST(Ddp, SaysSoIfTheLossLeavesOutAnOutput, World(2)) {
  const auto model = OnDevice<Heads>();
  DistributedDataParallel ddp(model, Group(), {.find_unused_parameters = true});
  const auto [used, others] = ddp.Run([&] {
    return std::tuple(model->forward(0), std::vector{model->forward(1)});
  });
  EXPECT_THAT([&] { Loss(used).backward(); },
              ThrowsMessage<c10::Error>(HasSubstr("must use every output")));
}

DIST_TEST(Ddp, LeavesFrozenParametersAndInputGradientsAlone, World(2)) {
  const auto model = OnDevice();
  model->hidden->bias.set_requires_grad(false);
  DistributedDataParallel ddp(model, Group());
  const auto penalised =
      [](const std::function<at::Tensor(at::Tensor)>& forward, int rank) {
        const at::Tensor input = InputOf(rank).requires_grad_();
        const at::Tensor loss = Loss(forward(input));
        return loss + Loss(torch::autograd::grad({loss}, {input}, {}, true,
                                                 /*create_graph=*/true)[0]);
      };
  penalised([&](const at::Tensor& input) { return ddp.forward(input); }, Rank())
      .backward();
  ExpectMeanGradients(*model, [&](Regression& own, int rank) {
    own.hidden->bias.set_requires_grad(false);
    return penalised(
        [&](const at::Tensor& input) { return own.forward(input); }, rank);
  });
}

DIST_TEST(Ddp, RefusesWhatItWouldNotAverage, World(2)) {
  const auto model = OnDevice();
  model->hidden->bias.set_requires_grad(false);
  DistributedDataParallel ddp(model, Group());
  const at::Tensor first = Loss(ddp.forward(InputOf(Rank(), 0)));
  const at::Tensor second = Loss(ddp.forward(InputOf(Rank(), 1)));
  torch::autograd::grad({first}, {model->output->weight}, {},
                        /*retain_graph=*/true);
  first.backward();
  EXPECT_THAT([&] { second.backward(); },
              ThrowsMessage<c10::Error>(HasSubstr("a second backward")));
  ExpectMeanGradients(*model, [](Regression& own, int rank) {
    own.hidden->bias.set_requires_grad(false);
    return Loss(own.forward(InputOf(rank, 0)));
  });

  model->hidden->bias.set_requires_grad(true);
  EXPECT_THAT(
      [&] { ddp.forward(InputOf(Rank())); },
      ThrowsMessage<c10::Error>(HasSubstr("\"hidden.bias\" was unfrozen")));
}

DIST_TEST(Ddp, RefusesAModuleThatWasLoadedOrConvertedSince, World(2)) {
  void (*const changes[])(const std::shared_ptr<Regression>&) = {
      [](const std::shared_ptr<Regression>& model) {
        std::stringstream bytes;
        torch::save(model, bytes);
        torch::load(model, bytes);
      },
      [](const std::shared_ptr<Regression>& model) {
        model->to(at::kFloat);
        model->to(at::kDouble);
      }};
  for (const auto change : changes) {
    const auto model = OnDevice();
    DistributedDataParallel ddp(model, Group());
    model->LoadWeights(NewModel()->GetWeights(), Strictness::kStrict);
    Loss(ddp.forward(InputOf(Rank()))).backward();
    change(model);
    EXPECT_THAT(
        [&] { ddp.forward(InputOf(Rank())); },
        ThrowsMessage<c10::Error>(HasSubstr("\"hidden.weight\" was replaced")));
  }
}

class Words : public torch::nn::Module {
 public:
  Words() {
    table = register_module(
        "table",
        torch::nn::Embedding(torch::nn::EmbeddingOptions(9, 2).sparse(true)));
  }
  at::Tensor forward(int rank) { return table(at::arange(3) + rank); }
  torch::nn::Embedding table = nullptr;
};

DIST_TEST(Ddp, AveragesSparseGradients,
          World(2).FailsOn(AnyNccl(), FailureKind::kException,
                           {"\"table.weight\" gets sparse gradients"})) {
  const auto model = OnDevice<Words>();
  DistributedDataParallel ddp(model, Group());
  Loss(ddp.forward(Rank())).backward();
  ExpectMeanGradients(
      *model, [](Words& own, int rank) { return Loss(own.forward(rank)); });
}

DIST_TEST(Ddp, BeginsEachStepWithTheFirstRanksBuffersIfAskedTo, Everywhere(2)) {
  for (const bool broadcast : {true, false}) {
    torch::nn::BatchNorm1d norm(4);
    norm->to(Device(), at::kDouble);
    DistributedDataParallel ddp(norm, Group(),
                                {.broadcast_buffers = broadcast});
    // Two forwards before a backward, which needs the buffers that it saved.
    Loss(ddp.forward(InputOf(Rank())) + ddp.forward(InputOf(Rank())))
        .backward();
    const at::Tensor earlier = InputOf(broadcast ? 0 : Rank()).mean(0);
    EXPECT_THAT(norm->running_mean,
                TensorNear(0.09 * earlier + 0.1 * InputOf(Rank()).mean(0)));
    ddp.SyncBuffers();
    EXPECT_THAT(norm->running_mean, TensorNear(0.19 * InputOf(0).mean(0)));
  }
}

DIST_TEST(Ddp, DoesNotCommunicateWithoutGradModeOrOnceDestroyed, World(2)) {
  const auto model = OnDevice<TiedNet>();
  const at::Tensor input = InputOf(0).to(at::kFloat);
  auto ddp = std::make_unique<DistributedDataParallel<TiedNet>>(model, Group());
  const uint64_t before =
      Group()->getDefaultBackend()->getSequenceNumberForGroup();
  {
    const c10::NoGradGuard no_grad;
    ddp->forward(input);
  }
  ddp.reset();
  Loss(model->forward(input)).backward();
  EXPECT_EQ(Group()->getDefaultBackend()->getSequenceNumberForGroup(), before);
}

DIST_TEST(Ddp, WorksInASubgroupWithoutRankZero, World(3)) {
  const auto group = NewGroup({1, 2});
  if (!group) return;
  torch::nn::Linear layer(torch::nn::LinearOptions(1, 1).bias(false));
  layer->weight.detach().fill_(Rank());
  DistributedDataParallel ddp(layer, group);
  ddp.forward(at::full({1, 1}, 10.0F * static_cast<float>(Rank())))
      .sum()
      .backward();
  EXPECT_EQ(layer->weight.item<float>(), 1);
  EXPECT_EQ(layer->weight.grad().item<float>(), 15);
}

DIST_TEST(Ddp, NamesTheParameterInWhichModelsDiffer, Everywhere(3)) {
  const std::pair<void (*)(Regression&), std::string> cases[] = {
      {[](Regression& own) {
         own.output->weight.set_data(own.output->weight.reshape({6, 4}));
       },
       "for parameter \"output.weight\", rank 0 has Double[4, 6] (trained) and "
       "rank 2 has Double[6, 4]"},
      {[](Regression& own) { own.output->to(at::kFloat); },
       "rank 2 has Float[4, 6]"},
      {[](Regression& own) { own.hidden->bias.set_requires_grad(false); },
       "rank 2 has Double[6] (not trained)"},
      {[](Regression& own) { own.unregister_module("hidden"); },
       "rank 2 lacks parameter \"hidden.weight\""},
      {[](Regression& own) { own.register_buffer("a\tb", at::ones(1)); },
       "rank 2 has buffer \"a\\tb\", which rank 0 lacks"},
      {[](Regression& own) {
         own.unregister_module("hidden");
         own.register_module("hidden", own.hidden);
       },
       "rank 0 registers parameter \"hidden.weight\" before parameter "
       "\"output.weight\""}};
  for (const auto& [change, problem] : cases) {
    const auto model = OnDevice();
    if (Rank() == 2) change(*model);
    EXPECT_THAT([&] { DistributedDataParallel(model, Group()); },
                ThrowsMessage<c10::Error>(HasSubstr(problem)));
  }
  EXPECT_THAT(
      [] {
        DistributedDataParallel(OnDevice(), Group(),
                                {.find_unused_parameters = Rank() == 1});
      },
      ThrowsMessage<c10::Error>(HasSubstr("for the options, rank 0 has")));
  EXPECT_THAT(
      [] {
        DistributedDataParallel(std::make_shared<torch::nn::Module>(), Group());
      },
      ThrowsMessage<c10::Error>(
          HasSubstr("has no parameter that requires a gradient")));
}

DIST_TEST(Ddp, SendsOneAllReduceInAStep, Everywhere(2)) {
  torch::nn::Linear model(4, 4);
  model->to(Device());
  DistributedDataParallel ddp(model, Group());
  const auto calls_of_a_step = [&] {
    const CallLog log;
    Loss(ddp.forward(at::ones({2, 4}, Device()))).backward();
    return log.calls();
  };
  const auto gradients = IsCall("allreduce", 80);
  EXPECT_THAT(calls_of_a_step(), testing::ElementsAre(gradients));
  // The ranks agree once on the order of the buckets.
  EXPECT_THAT(calls_of_a_step(),
              testing::ElementsAre(IsCall("broadcast"), IsCall("broadcast"),
                                   gradients));
  EXPECT_THAT(calls_of_a_step(), testing::ElementsAre(gradients));
  const auto no_sync = ddp.NoSync();
  EXPECT_THAT(calls_of_a_step(), testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep
