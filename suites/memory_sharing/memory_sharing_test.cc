// What workers share with their parent, and what is their own.

#include <cstdint>
#include <vector>

#include "lockstep/parallel/tie_weights.h"
#include "suites/models/models.h"
#include "torch/csrc/distributed/c10d/FileStore.hpp"
#include "torch/nn/modules/container/sequential.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Returns a model with values that its factory would not produce.
Portable<TiedNet> ParentsModel() {
  Portable<TiedNet> model = NewModel<TiedNet>();
  model->small.copy_(at::arange(3) + 7);
  model->large.copy_(at::arange(model->large.numel()).view_as(model->large));
  return model;
}

at::Tensor ParentsTensor() { return at::arange(6).view({2, 3}) * 10; }

// Rank r adds r + 1 to row r.
at::Tensor TensorAfterWrites() {
  return ParentsTensor() + at::arange(1, 3).view({2, 1});
}

void ExpectParentsValuesInPrivate(const TiedNet& model) {
  const Weights weights = model.GetWeights();
  ExpectSameWeights(weights, ParentsModel()->GetWeights());
  for (const auto& [name, tensor] : weights)
    EXPECT_FALSE(IsShared(tensor)) << name;
}

void Overwrite(const TiedNet& model) {
  for (const auto& [name, tensor] : model.GetWeights()) tensor.fill_(-1);
}

void ExpectTiesAndViews(TiedNet& model) {
  EXPECT_EQ(model.first->weight.data_ptr(), model.second->weight.data_ptr());
  EXPECT_THAT(model.second->weight, TensorEq(ParentsModel()->first->weight));
  EXPECT_EQ(model.column.data_ptr(), model.large.select(1, 3).data_ptr());
  EXPECT_EQ(model.column.strides(), model.large.select(1, 3).strides());

  const at::Tensor input = MakeData(5)[0].to(at::kFloat);
  const at::Tensor inner =
      model.first->weight.detach().clone().requires_grad_();
  const at::Tensor outer =
      model.first->weight.detach().clone().requires_grad_();
  at::linear(at::linear(input, inner, model.first->bias), outer,
             model.second->bias)
      .square()
      .sum()
      .backward();
  model.forward(input).square().sum().backward();
  EXPECT_THAT(model.named_parameters()["first.weight"].grad(),
              TensorNear(inner.grad() + outer.grad()));
}

class MemorySharing : public EachStartMethod {};
LOCKSTEP_LAUNCHING_SUITE(MemorySharing);

TEST_P(MemorySharing, NothingIsSharedBeforeTheLaunch) {
  const Portable<TiedNet> model = ParentsModel();
  const at::Tensor tensor = ParentsTensor();
  const Launcher launcher = On(2);
  EXPECT_FALSE(IsShared(tensor));
  ExpectParentsValuesInPrivate(*model);

  launcher.Run(
      [](const Worker&, const Portable<TiedNet>&, const at::Tensor&) {}, model,
      tensor);
  EXPECT_TRUE(IsShared(tensor));
}

TEST_P(MemorySharing, AllSeeAWriteToABareTensor) {
  const at::Tensor tensor = ParentsTensor();
  const at::Tensor earlier_view = tensor.t();
  On(2).Run(
      [](const Worker& worker, const at::Tensor& shared) {
        EXPECT_TRUE(IsShared(shared));
        shared[worker.rank()] += worker.rank() + 1;
        Barrier(worker);
        EXPECT_THAT(shared, TensorEq(TensorAfterWrites()));
      },
      tensor);
  EXPECT_THAT(tensor, TensorEq(TensorAfterWrites()));
  EXPECT_THAT(earlier_view, TensorEq(TensorAfterWrites().t()));
}

TEST_P(MemorySharing, AModuleHasTheParentsValuesAndIsPrivate) {
  const Portable<TiedNet> model = ParentsModel();
  On(2).Run(
      [](const Worker& worker, const std::shared_ptr<TiedNet>& own) {
        ExpectParentsValuesInPrivate(*own);
        Barrier(worker);
        if (worker.rank() == 1) Overwrite(*own);
        Barrier(worker);
        if (worker.rank() == 0) ExpectParentsValuesInPrivate(*own);
      },
      model);
  ExpectParentsValuesInPrivate(*model);
}

TEST_P(MemorySharing, AModuleIsPrivateEvenIfItsBufferIsAlsoPassedBare) {
  const Portable<TiedNet> model = ParentsModel();
  On(1).Run(
      [](const Worker&, const at::Tensor& bare,
         const std::shared_ptr<TiedNet>& own) {
        Overwrite(*own);
        EXPECT_THAT(bare, TensorEq(ParentsModel()->large));
      },
      model->large, model);
  ExpectSameWeights(model->GetWeights(), ParentsModel()->GetWeights());
}

TEST_P(MemorySharing, TiesAndViewsSurviveBothWays) {
  const std::vector<Portable<TiedNet>> returned = On(2).Run(
      [](const Worker& worker, Portable<TiedNet> own) {
        ExpectTiesAndViews(*own);
        own->small += worker.rank();
        return own;
      },
      ParentsModel());
  ExpectTiesAndViews(*returned[1]);
  EXPECT_THAT(returned[1]->small, TensorEq(ParentsModel()->small + 1));
}

TEST_P(MemorySharing, AModuleKeepsItsDtypeAndFlags) {
  const auto linear = MakePortable<torch::nn::Linear>(3, 2);
  linear->to(at::kDouble);
  linear->bias.set_requires_grad(false);
  const Portable<TiedNet> model = ParentsModel();
  model->second->eval();
  On(1).Run(
      [](const Worker&, torch::nn::Linear own, const Portable<TiedNet>& net,
         const Portable<TiedNet>& again) {
        EXPECT_EQ(own->weight.scalar_type(), at::kDouble);
        EXPECT_TRUE(own->weight.requires_grad());
        EXPECT_FALSE(own->bias.requires_grad());
        EXPECT_TRUE(net->first->is_training());
        EXPECT_FALSE(net->second->is_training());
        EXPECT_EQ(net.get(), again.get());
      },
      linear, model, model);
}

class InATrainer : public testing::TestWithParam<Strategy> {};
INSTANTIATE_TEST_SUITE_P(, InATrainer,
                         testing::Values(Strategy::kDdpSpawn,
                                         Strategy::kDdpFork),
                         testing::PrintToStringParamName());

void CheckAtFitStart(TrainingRun& run, const Probe::Notes& notes) {
  // There is no group yet.
  c10d::FileStore store(notes.dir / "store", /*numWorkers=*/-1);
  auto& model = dynamic_cast<TiedNet&>(*run.model);
  ExpectParentsValuesInPrivate(model);
  ExpectTiesAndViews(model);
  EXPECT_TRUE(IsShared(notes.shared));

  notes.shared[run.rank] += run.rank + 1;
  if (run.rank == 1) Overwrite(model);
  store.set(std::to_string(run.rank), std::vector<uint8_t>{1});
  store.wait({"0", "1"});
  EXPECT_THAT(notes.shared, TensorEq(TensorAfterWrites()));
  if (run.rank == 0) ExpectParentsValuesInPrivate(model);
}

DIST_TEST_P(InATrainer, TheSameHoldsAtFitStart, Parent(GetParam())) {
  const Portable<TiedNet> model = ParentsModel();
  const at::Tensor tensor = ParentsTensor();
  Trainer trainer({.strategy = GetParam(),
                   .devices = 2,
                   .limits = {.steps = 0},
                   .callbacks = {Probe::At(Probe::kFitStart, CheckAtFitStart,
                                           {tensor, SharedDir()})}});
  trainer.Fit(model, MakeData(8));
  EXPECT_EQ(trainer.steps(), 0);
  EXPECT_THAT(tensor, TensorEq(TensorAfterWrites()));
  ExpectParentsValuesInPrivate(*model);
  ExpectTiesAndViews(*model);
}

DIST_TEST(OnAGpu, AModuleArrivesOnTheCpuAndABareTensorIsRefused,
          Parent().RunIf(MinGpus(1))) {
  const Portable<TiedNet> model = ParentsModel();
  model->to(at::kCUDA);
  const Launcher launcher({.gpus = {0}});
  const auto results = launcher.Run(
      [](const Worker& worker, const Portable<TiedNet>& own) {
        EXPECT_TRUE(own->small.is_cpu());
        ExpectParentsValuesInPrivate(*own);
        return own->small.to(worker.device());
      },
      model);
  EXPECT_THAT(results[0], TensorEq(ParentsModel()->small));
  EXPECT_THAT(
      [&] {
        launcher.Run([](const Worker&, const at::Tensor&) {}, model->small);
      },
      ThrowsMessage<std::invalid_argument>(HasSubstr("Move it to the CPU")));
}

torch::nn::Sequential TwoLayers() {
  return torch::nn::Sequential(torch::nn::Linear(4, 4),
                               torch::nn::Linear(4, 4));
}

DIST_TEST(Factories, MustMakeAllMembersAndTies, Parent(StartMethod::kFork)) {
  const auto expect_refused = [](const std::string& problem,
                                 const auto&... modules) {
    const std::vector<Portable<torch::nn::Module>> all = {modules...};
    EXPECT_THAT(
        [&] {
          Launcher({.start = StartMethod::kFork})
              .Run([](const Worker&,
                      const std::vector<Portable<torch::nn::Module>>&) {},
                   all);
        },
        ThrowsMessage<LaunchError>(HasSubstr(problem)));
  };
  const auto layer = [](const auto& layers, int index) {
    return layers->template ptr<torch::nn::LinearImpl>(index);
  };

  const auto tied_late = FromFactory(TwoLayers);
  TieWeights(*tied_late, layer(tied_late, 1)->weight,
             layer(tied_late, 0)->weight);
  expect_refused("it makes \"1.weight\", which the original lacks", tied_late);

  const auto grown = FromFactory(TwoLayers);
  grown->register_buffer("extra", at::ones(1));
  expect_refused("it makes no \"extra\"", grown);

  const auto one = FromFactory(TwoLayers);
  const auto other = FromFactory(TwoLayers);
  other->replace_module("0", layer(one, 1));
  expect_refused(
      "\"1.bias\" and \"0.bias\" are one tensor only in the original", one,
      other);
}

DIST_TEST(Factories, NeverWriteToTheTensorsThatAModuleWasMadeFrom,
          Parent(StartMethod::kFork)) {
  const at::Tensor start = at::zeros(2);
  const auto module = FromFactory(
      [](const at::Tensor& own) {
        auto made = std::make_shared<torch::nn::Module>();
        made->register_buffer("count", own.add_(1));
        return made;
      },
      start);
  Launcher({.ranks = 2, .start = StartMethod::kFork})
      .Run([](const Worker&, const Portable<torch::nn::Module>&) {}, module);
  EXPECT_THAT(module->buffers()[0], TensorEq(at::ones(2)));
  EXPECT_FALSE(IsShared(start));
}

DIST_TEST(Ties, AreSteppedOnceAndSurviveAChangeOfDtype, Parent()) {
  const Portable<TiedNet> model = ParentsModel();
  EXPECT_EQ(model->parameters().size(), 3);
  model->TrainingStep(MakeData(5)).backward();
  const at::Tensor expected =
      model->first->weight - 0.1 * model->first->weight.grad();
  model->MakeOptimizer()->step();
  EXPECT_THAT(model->second->weight, TensorNear(expected));

  model->to(at::kDouble);
  EXPECT_EQ(model->second->weight.scalar_type(), at::kDouble);
  EXPECT_EQ(model->second->weight.data_ptr(), model->first->weight.data_ptr());
}

DIST_TEST(Ties, LeaveNoMemberWithAWeightThatIsNotRegistered, Parent()) {
  TiedNet model;
  auto third = model.register_module("third", torch::nn::Linear(4, 4));
  for (at::Tensor* member : {&model.first->weight, &model.second->weight}) {
    EXPECT_THAT([&] { TieWeights(model, *member, third->weight); },
                ThrowsMessage<c10::Error>(HasSubstr("an earlier tie")));
  }
  TieWeights(model, third->weight, model.second->weight);
  EXPECT_TRUE(third->weight.is_same(model.first->weight));
  EXPECT_EQ(model.parameters().size(), 4);
}

DIST_TEST(Ties, NeedTwoParametersThatMatch, Parent()) {
  Regression model;
  EXPECT_THAT(
      [&] { TieWeights(model, model.output->weight, model.hidden->weight); },
      ThrowsMessage<c10::Error>(
          HasSubstr("\"output.weight\" is CPUDoubleType[4, 6]")));
  EXPECT_THAT(
      [&] {
        TieWeights(model, model.output->weight, at::zeros({4, 6}, at::kDouble));
      },
      ThrowsMessage<c10::Error>(HasSubstr("the source is no parameter")));
  EXPECT_EQ(model.parameters().size(), 4);
}

}  // namespace
}  // namespace lockstep
