// What the parity check reports, and what it refuses.

#include <memory>
#include <string>
#include <vector>

#include "lockstep/expect/internal/failure_of.h"
#include "lockstep/parallel/tie_weights.h"
#include "suites/models/sharding_checks.h"
#include "suites/parity/schemes.h"

namespace lockstep {
namespace {

using internal::FailureOf;
using internal::Reports;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

class Parity : public testing::Test {
 protected:
  template <typename Distributed>
  std::string Checking(Distributed distributed,
                       const ParityOptions& options = {}) {
    return FailureOf(
        [&] { EXPECT_PARITY(NewMlp, batch_, MlpLoss, distributed, options); });
  }

  Batch batch_ = MlpBatch();
};
DIST_SUITE(Parity, ShardingTest::Worlds({2, 3}));

TEST_F(Parity, NamesAnyOtherConstantFactor) {
  EXPECT_THAT(Checking([](Mlp& model, const Batch& batch) {
                return DataParallel(model, batch, 1.25 / WorldSize());
              }),
              Reports("\"up.weight\"", "is 1.25 times that of one process\n"));
}

TEST_F(Parity, StartsAtTheFirstTensorAndStepThatDiverge) {
  for (const double error : {1e-3, double{NAN}}) {
    const auto late = [error, step = 0](Mlp& model,
                                        const Batch& batch) mutable {
      const at::Tensor loss = Averaged(model, batch);
      if (++step < 2 || Rank() != 1) return loss;
      model->down->weight.grad()[2][5] += error;
      model->down->bias.mutable_grad().reset();
      return loss;
    };
    EXPECT_THAT(Checking(late),
                Reports("parity: in step 2 of 3, the gradient of "
                        "\"down.weight\" on rank 1 differs",
                        "1 of the 72 elements", "[2, 5] on rank 1",
                        "Also:\n  the gradient of \"down.bias\" on rank 1 is "
                        "zero or missing",
                        "rounding of float32: 2 of 4"));
  }
}

TEST_F(Parity, FindsAMeanOfMeansOverUnequalCounts) {
  batch_ = MlpBatch(at::kFloat, 25);
  EXPECT_THAT(Checking(Averaged),
              Reports("parity: in step 1 of 3, the ranks' mean loss differs",
                      "unequal numbers of rows"));
  EXPECT_PARITY(NewMlp, batch_, MlpLoss, [](Mlp& model, const Batch& batch) {
    const Batch own = OwnRows(batch);
    const at::Tensor loss = Backward(MlpLoss(model, own) * own[0].size(0) / 25);
    for (const at::Tensor& parameter : model->parameters())
      SumOverRanks(parameter.grad());
    return SumOverRanks(loss.detach());
  });
}

TEST_F(Parity, ComparesAnUpdateOfYourOwn) {
  // The gradients are kept apart, and each parameter is stepped by hand.
  const auto by_hand = [](double rate) {
    return [rate](Mlp& model) {
      const auto gradients = std::make_shared<ModelState>();
      const auto step = [=](const Batch& batch) mutable {
        const at::Tensor loss = Averaged(model, batch);
        for (auto& item : model->named_parameters())
          (*gradients)[item.key()] = std::exchange(item->mutable_grad(), {});
        return loss;
      };
      const auto update = [=] {
        for (auto& item : model->named_parameters())
          item->detach().sub_(rate * gradients->at(item.key()));
      };
      return Scheme{.step = step, .update = update, .gradients = [=] {
                      return *gradients;
                    }};
    };
  };
  const ParityOptions options = {.optimizer = [](const auto& all) {
    return std::make_shared<torch::optim::SGD>(all, 0.1);
  }};
  EXPECT_EQ(Checking(by_hand(0.1), options), "");
  EXPECT_THAT(Checking(by_hand(0.1 * WorldSize()), options),
              AllOf(Reports("the update of \"up.weight\"", "(factor W)",
                            "The loss and the gradients agree"),
                    Not(HasSubstr("a sum over the ranks"))));
  EXPECT_THAT(Checking(by_hand(0), options),
              Reports("the update of \"up.weight\"", "zero or missing"));
}

TEST_F(Parity, AllowsThePrecisionThatItIsToldOf) {
  const auto compressed = [](Mlp& model, const Batch& batch) {
    const at::Tensor loss = Backward(MlpLoss(model, OwnRows(batch)));
    for (const at::Tensor& each : model->parameters())
      each.grad().copy_(SumOverRanks(each.grad().to(at::kBFloat16)) /
                        WorldSize());
    return loss;
  };
  EXPECT_THAT(Checking(compressed),
              Reports("the gradient of", "rounding of float32",
                      "set ParityOptions::precision"));
  EXPECT_EQ(Checking(compressed, {.precision = at::kBFloat16}), "");
}

TEST_F(Parity, RefusesAModelThatDoesNotCoverTheReference) {
  const auto changed = [](auto change) {
    return [change](Mlp&) {
      Scheme scheme = TensorParallel(at::kFloat);
      change(scheme);
      return scheme;
    };
  };
  EXPECT_THAT(
      Checking(changed([](Scheme& scheme) { scheme.part = nullptr; })),
      Reports("rank 0 has \"up.weight\" in the shape", "should have [24, 6]"));
  EXPECT_THAT(Checking(changed([](Scheme& scheme) {
                scheme.model->register_parameter("untied", at::ones({1}));
              })),
              Reports("\"untied\", which one process lacks"));
  EXPECT_THAT(Checking(changed([](Scheme& scheme) {
                scheme.model->unregister_module("down");
              })),
              Reports("no rank has the parameter \"down.weight\""));
  EXPECT_THAT(Checking(changed([](Scheme& scheme) {
                scheme.part = [part = scheme.part](const std::string& name,
                                                   const at::Tensor& whole) {
                  return name == "up.bias" ? whole.chunk(WorldSize())[0]
                                           : part(name, whole);
                };
              })),
              Reports("no rank has", "elements of \"up.bias\""));
  EXPECT_THAT(
      Checking([](Mlp& model) {
        if (Rank() == 1) model->up->bias.detach().add_(1e-4);
        return Scheme{.step = [](const Batch&) { return at::Tensor(); }};
      }),
      Reports("before step 1, the value of \"up.bias\" on rank 1"));
}

TEST_F(Parity, RefusesACheckThatWouldProveNothing) {
  EXPECT_THAT(
      FailureOf([&] {
        EXPECT_PARITY([one = Mlp()] { return one; }, batch_, MlpLoss, Averaged);
      }),
      Reports("error: two models from the factory share \"up.weight\""));
  const auto flat = [](Mlp& model, const Batch& batch) {
    return 0 * MlpLoss(model, batch);
  };
  EXPECT_THAT(FailureOf([&] { EXPECT_PARITY(NewMlp, batch_, flat, Averaged); }),
              Reports("error: all gradients are zero"));
  EXPECT_THAT(Checking([](Mlp& model, const Batch& batch) {
                return (Averaged(model, batch), at::Tensor());
              }),
              Reports("error: the step returned a loss on no rank"));
  EXPECT_THAT([&] { Checking(Averaged, {.steps = 0}); }, Refuses("steps is 0"));
  batch_[1][0] = NAN;
  EXPECT_THAT(Checking(Averaged),
              Reports("error: in step 1, the loss is not finite"));
}

TEST_F(Parity, RefusesEqualShares) {
  batch_ = {batch_[0].slice(0, 0, 2).repeat({WorldSize(), 1}),
            at::ones({2L * WorldSize(), 3}, Device())};
  EXPECT_THAT(Checking(Averaged),
              Reports("error: OwnRows() gave equal shares to ranks 0-"));
  // One tensor whose shares differ is enough.
  batch_[1] = at::randn_like(batch_[1]);
  EXPECT_EQ(Checking(Averaged), "");
}

TEST_F(Parity, RefusesSharesThatRepeatOneRowUnevenly) {
  const int64_t rows = 2L * WorldSize() + 1;
  batch_ = {batch_[0][0].repeat({rows, 1}), batch_[1][0].repeat({rows, 1})};
  for (const Shares shares : {Shares::kEven, Shares::kUneven}) {
    EXPECT_THAT(Checking([&](Mlp& model, const Batch& batch) {
                  const at::Tensor loss =
                      MlpLoss(model, OwnRows(batch, shares));
                  loss.backward();
                  return loss;
                }),
                Reports("error: OwnRows() gave equal shares"))
        << shares;
  }
}

TEST_F(Parity, RefusesEqualSharesThatWereCutBeforeTheSteps) {
  batch_ = {at::ones_like(batch_[0]), at::ones_like(batch_[1])};
  const auto alone_on = [](Mlp& model, const Batch& own) {
    const at::Tensor loss = MlpLoss(model, own);
    loss.backward();
    return loss;
  };
  const auto refused = Reports("error: OwnRows() gave equal shares");
  EXPECT_THAT(Checking([&](Mlp& model) {
                return [&, own = OwnRows(batch_)](const Batch&) {
                  return alone_on(model, own);
                };
              }),
              refused);
  EXPECT_THAT(Checking([&, own = OwnRows(batch_)](Mlp& model, const Batch&) {
                return alone_on(model, own);
              }),
              refused);
}

TEST_F(Parity, GivesAllRanksTheBatchOfTheLowest) {
  EXPECT_DISTINCT(batch_);
  const Batch own = {batch_[0], batch_[1], at::Tensor(),
                     at::ones({1 + Rank()}, Device()).requires_grad_()};
  EXPECT_PARITY(NewMlp, own, MlpLoss, [](Mlp& model, const Batch& batch) {
    EXPECT_REPLICATED(batch);
    EXPECT_TRUE(batch.at(3).requires_grad());
    return Averaged(model, {batch[0], batch[1]});
  });
}

TEST_F(Parity, TakesANewBatchForEachStep) {
  const auto batches = [](int /*step*/) { return MlpBatch(); };
  const auto stale = [labels = at::Tensor()](Mlp& model,
                                             const Batch& batch) mutable {
    const at::Tensor last = std::exchange(labels, batch[1]);
    return Averaged(model, {batch[0], last.defined() ? last : batch[1]});
  };
  EXPECT_PARITY(NewMlp, batches, MlpLoss, Averaged);
  EXPECT_THAT(
      FailureOf([&] { EXPECT_PARITY(NewMlp, batches, MlpLoss, stale); }),
      Reports("parity: in step 2 of 3"));
}

// The buffers are a running mean of the inputs, a count of calls, and a mask.
Mlp NewMlpWithBuffers() {
  Mlp model;
  model->up->register_buffer("mean", at::zeros({6}, Device()));
  model->register_buffer("calls", at::zeros({}, at::kLong));
  model->register_buffer("mask", at::full({2, 2}, -INFINITY).triu(1));
  return model;
}

void Track(Mlp& model, const at::Tensor& mean) {
  model->named_buffers()["up.mean"].lerp_(mean, 0.1);
  model->named_buffers()["calls"] += 1;
}

TEST_F(Parity, ComparesBuffers) {
  // A mean that is zero apart from rounding errors must pass too.
  for (const double share : {0.0, 1.0}) {
    const auto check = [&](const auto& corrupt, const ParityOptions& options) {
      const Batch batch = {batch_[0] - share * batch_[0].mean(0), batch_[1]};
      const auto loss = [](Mlp& model, const Batch& whole) {
        Track(model, whole[0].mean(0));
        return MlpLoss(model, whole);
      };
      const auto step = [&](Mlp& model, const Batch& whole) {
        Track(model, SumOverRanks(OwnRows(whole)[0].mean(0)) / WorldSize());
        if (Rank() == 1) corrupt(model->named_buffers());
        return Averaged(model, whole);
      };
      return FailureOf([&] {
        EXPECT_PARITY(NewMlpWithBuffers, batch, loss, step, options);
      });
    };
    const auto shift = [](auto buffers) { buffers["up.mean"] += 1e-3; };
    EXPECT_EQ(check([](const auto&) {}, {}), "");
    EXPECT_THAT(check(shift, {}),
                Reports("the buffer \"up.mean\" on rank 1", "ignored_buffers"));
    EXPECT_EQ(check(shift, {.ignored_buffers = {"mean"}}), "");
    EXPECT_THAT(check(shift, {.ignored_buffers = {"ean"}}),
                Reports("error", "\"ean\", which is no buffer"));
    EXPECT_THAT(check([](auto buffers) { buffers["calls"] += 1; }, {}),
                Reports("the buffer \"calls\" on rank 1"));
    EXPECT_THAT(check([](auto buffers) { buffers["mask"].zero_(); }, {}),
                Reports("the buffer \"mask\" on rank 1", "infinite"));
    EXPECT_THAT(check([](auto buffers) { buffers["calls"].resize_({2}); }, {}),
                Reports("has 2 elements"));
  }
}

TEST_F(Parity, GivesNoHintWithoutEvidence) {
  const auto no_hint = Not(testing::ContainsRegex(
      "unequal|[Bb]atch norm|16.bit|collective|ReLU|must return"));
  // Every rank takes the first rank's rows.
  EXPECT_THAT(Checking([](Mlp& model, const Batch& batch) {
                return Backward(MlpLoss(
                    model, {batch[0].chunk(2)[0], batch[1].chunk(2)[0]}));
              }),
              AllOf(Reports("mean loss differs"), no_hint));
  // A small error that has nothing to do with a dtype.
  EXPECT_THAT(Checking([](Mlp& model, const Batch& batch) {
                const at::Tensor loss = Averaged(model, batch);
                model->up->weight.grad().add_(model->up->weight.detach(), 1e-4);
                return loss;
              }),
              AllOf(Reports("the gradient of"), no_hint));
  // The ranks differ from each other, but not because a collective is missing.
  EXPECT_THAT(Checking([](Mlp& model, const Batch& batch) {
                const at::Tensor loss = Averaged(model, batch);
                model->up->weight.grad().add_(Rank());
                return loss;
              }),
              AllOf(Reports("also differ from each other"), no_hint));
  EXPECT_THAT(Checking([](Mlp& model, const Batch& batch) {
                return Backward(MlpLoss(model, OwnRows(batch)));
              }),
              Reports("Their mean is right"));
}

DIST_TEST_F(Parity, MentionsRandomNumbersAndKeepsTheRanksGeneratorsTogether,
            ShardingTest::Worlds({2, 3}).SameSeed()) {
  const auto loss = [](Mlp& model, const Batch& batch) {
    return MlpLoss(model, {at::dropout(batch[0], 0.5, true), batch[1]});
  };
  EXPECT_THAT(FailureOf([&] {
                EXPECT_PARITY(NewMlp, batch_, loss,
                              [&](Mlp& model, const Batch& batch) {
                                return Backward(loss(model, OwnRows(batch)));
                              });
              }),
              Reports("draws random numbers"));
  EXPECT_REPLICATED(at::rand({2}, Device()));
  // On the whole batch, each rank draws what the reference does.
  EXPECT_PARITY(NewMlp, batch_, loss, [&](Mlp& model, const Batch& batch) {
    return Backward(loss(model, batch));
  });
}

TEST_F(Parity, PassesAPipeline) {
  EXPECT_PARITY(NewMlp, batch_, MlpLoss, [](Mlp& whole) {
    const auto stage = std::make_shared<torch::nn::Module>();
    if (Rank() < 2)
      stage->register_module(Rank() == 0 ? "up" : "down",
                             Rank() == 0 ? whole->up : whole->down);
    const auto step = [whole](const Batch& batch) mutable {
      const at::Tensor nothing = at::zeros({24, 24}, Device());
      const at::Tensor hidden =
          Rank() == 0 ? whole->up(batch[0]).relu() : nothing;
      const at::Tensor received =
          SumOverRanks(hidden.detach().clone()).requires_grad_();
      const at::Tensor loss =
          Rank() == 1 ? Backward(at::mse_loss(whole->down(received), batch[1]))
                      : at::Tensor();
      const at::Tensor gradient =
          SumOverRanks(Rank() == 1 ? received.grad() : nothing);
      if (Rank() == 0) hidden.backward(gradient);
      return loss;
    };
    return Scheme{.step = step, .model = stage};
  });
}

TEST_F(Parity, TellsALostTieFromOneAcrossStages) {
  const auto layers = [](bool tied, const std::vector<std::string>& names) {
    const auto model = std::make_shared<torch::nn::Module>();
    std::vector<torch::nn::Linear> all;
    all.reserve(names.size());
    for (const std::string& name : names) {
      all.emplace_back(model->register_module(
          name, torch::nn::Linear(torch::nn::LinearOptions(6, 6).bias(false))));
    }
    model->to(Device());
    if (tied) TieWeights(*model, all[1]->weight, all[0]->weight);
    return model;
  };
  // The sum of one term for each layer.
  const auto loss = [](const std::shared_ptr<torch::nn::Module>& model,
                       const Batch& batch) {
    at::Tensor sum = at::zeros({}, Device());
    for (const auto& layer : model->children())
      sum =
          sum + layer->as<torch::nn::Linear>()->forward(batch[0]).sin().mean();
    return sum;
  };
  const auto check = [&](const std::vector<std::string>& names) {
    const auto model = layers(false, names);
    const auto step = [&](const Batch& batch) {
      const at::Tensor own =
          Backward(loss(model, batch) * (Rank() < 2 ? 1 : 0));
      SumOverRanks(model->parameters()[0].grad());
      return SumOverRanks(own.detach());
    };
    return FailureOf([&] {
      EXPECT_PARITY([&] { return layers(true, {"embed", "head"}); }, batch_,
                    loss, [&](auto&) { return Scheme{step, model}; });
    });
  };
  EXPECT_EQ(check({Rank() == 0 ? "embed" : "head"}), "");
  EXPECT_THAT(check({"embed", "head"}),
              Reports("has \"head.weight\" apart from \"embed.weight\"",
                      "The tie was lost"));
}

TEST_F(Parity, DoesNotTakeALossThatChangesForRounding) {
  const auto changing = [calls = 0](Mlp& model, const Batch& batch) mutable {
    return MlpLoss(model, batch) * ++calls;
  };
  EXPECT_THAT(
      FailureOf([&] {
        EXPECT_PARITY(NewMlp, batch_, changing,
                      [](Mlp& model, const Batch& batch) {
                        return DataParallel(model, batch, 1);
                      });
      }),
      Reports("(factor W)", "a second call of the loss gives another result"));
}

TEST_F(Parity, NamesTheMistakesOfAFirstTry) {
  EXPECT_THAT(
      Checking([](Mlp& model, const Batch& batch) {
        const at::Tensor loss = Averaged(model, batch);
        torch::optim::SGD(model->parameters(), 0.01).step();
        return loss;
      }),
      Reports("the update of", "The step itself changes the parameters"));
  EXPECT_THAT(Checking([](Mlp&) {
                return [own = Mlp()](const Batch& batch) mutable {
                  return Averaged(own, batch);
                };
              }),
              Reports("No rank has any gradient", "Scheme::model"));
  const auto wraps_each_time = [](Mlp& model, const Batch& batch) {
    return Backward(at::mse_loss(Sharded(model, Group())(batch[0]), batch[1]));
  };
  EXPECT_THAT([&] { Checking(wraps_each_time); },
              Refuses("Make a Sharded once"));
  batch_ = MlpBatch(at::kFloat, WorldSize() - 1);
  EXPECT_THAT(Checking(Averaged),
              Reports("not finite on rank " + std::to_string(WorldSize() - 1),
                      "fewer rows than ranks"));
}

TEST_F(Parity, TakesALossThatRefusesOtherRows) {
  const auto strict = [&](Mlp& model, const Batch& batch) {
    TORCH_CHECK(batch[1].allclose(batch_[1]), "these are not my targets");
    return MlpLoss(model, batch);
  };
  const auto summed = [](Mlp& model, const Batch& batch) {
    return DataParallel(model, batch, 1);
  };
  EXPECT_THAT(FailureOf([&] { EXPECT_PARITY(NewMlp, batch_, strict, summed); }),
              Reports("(factor W)"));
}

TEST_F(Parity, MakesNoCallInTheGroup) {
  const uint64_t before = Collectives();
  EXPECT_EQ(Checking([](Mlp& model, const Batch& batch) {
              return Backward(MlpLoss(model, batch));
            }),
            "");
  EXPECT_EQ(Collectives(), before);
}

TEST_F(Parity, TakesTheNamesThatAStageMaps) {
  const auto as = [](const std::string& second_name) {
    return [=](Mlp& whole) {
      const auto stage = std::make_shared<torch::nn::Module>();
      stage->register_module("0", whole->up);
      stage->register_module("1", whole->down);
      return Scheme{.step =
                        [whole](const Batch& batch) mutable {
                          return Averaged(whole, batch);
                        },
                    .model = stage,
                    .plain_name =
                        [=](const std::string& name) {
                          return (name[0] == '0' ? "up" : second_name) +
                                 name.substr(1);
                        }};
    };
  };
  EXPECT_EQ(Checking(as("down")), "");
  EXPECT_THAT(
      Checking(as("head")),
      Reports("has \"1.weight\" as \"head.weight\", which one process lacks"));
  EXPECT_THAT(Checking(as("up")),
              Reports("error: ",
                      "\"up.weight\" for both \"0.weight\" and \"1.weight\""));
}

}  // namespace
}  // namespace lockstep
