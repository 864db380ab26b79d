// Small models, their data, and a callback that runs test code during a fit.

#ifndef LOCKSTEP_SUITES_MODELS_MODELS_H_
#define LOCKSTEP_SUITES_MODELS_MODELS_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <ostream>
#include <utility>

#include "lockstep/train/trainer.h"
#include "suites/models/launches.h"
#include "torch/nn/modules/linear.h"

namespace lockstep {

inline void PrintTo(Strategy strategy, std::ostream* out) {
  *out << NameOf(strategy);
}

inline World Parent(Strategy strategy) {
  return Parent(strategy == Strategy::kDdpFork ? StartMethod::kFork
                                               : StartMethod::kSpawn);
}

// Returns float64 inputs and targets, both of width 4. All rows differ.
Dataset MakeData(int64_t rows);

// Two linear layers with one weight between them, and buffers: a small one, a
// large one, and a strided view of that.
class TiedNet : public TrainableModule {
 public:
  TiedNet();
  at::Tensor forward(const at::Tensor& input) { return second(first(input)); }
  at::Tensor TrainingStep(const Batch& batch) override;
  std::unique_ptr<torch::optim::Optimizer> MakeOptimizer() override;

  torch::nn::Linear first = nullptr;
  torch::nn::Linear second = nullptr;
  at::Tensor small;
  at::Tensor large;
  at::Tensor column;
};

// Two float64 layers, trained with momentum, so that the optimizer has state.
class Regression : public TrainableModule {
 public:
  explicit Regression(double dropout = 0);
  at::Tensor forward(const at::Tensor& input);
  at::Tensor TrainingStep(const Batch& batch) override;
  std::unique_ptr<torch::optim::Optimizer> MakeOptimizer() override;

  torch::nn::Linear hidden = nullptr;
  torch::nn::Linear output = nullptr;

 private:
  const double dropout_;
};

// Returns a model with fixed weights, which differ from those that its factory
// draws.
template <typename Model = Regression, typename... Arguments>
Portable<Model> NewModel(Arguments... arguments) {
  Portable<Model> model = MakePortable<Model>(arguments...);
  double phase = 0;
  for (const at::Tensor& parameter : model->parameters()) {
    parameter.detach().copy_(
        (at::arange(parameter.numel()) + ++phase).sin().view_as(parameter) / 2);
  }
  return model;
}

Weights CopyOf(const Weights& weights);

// Expects the weights to be equal, apart from the rounding of float64 sums.
void ExpectSameWeights(const Weights& actual, const Weights& expected);

// Returns the weights of NewModel() after a plain training loop, without
// Lockstep's trainer or DDP.
Weights ReferenceFit(const Dataset& data, const SamplerOptions& sampler,
                     int64_t epochs);

// Calls a function at one hook.
class Probe : public Callback {
 public:
  enum Hook { kFitStart, kBatchEnd, kEvaluationEnd, kEpochEnd, kFitEnd };
  struct Notes {
    at::Tensor shared;  // Workers and their parent see each other's writes.
    std::filesystem::path dir;
  };
  using Action = void (*)(TrainingRun& run, const Notes& notes);

  static Portable<Callback> At(Hook hook, Action action, Notes notes = {}) {
    return MakePortable<Probe>(hook, action, std::move(notes));
  }

  Probe(Hook hook, Action action, Notes notes)
      : hook_(hook), action_(action), notes_(std::move(notes)) {}

 private:
  void OnFitStart(TrainingRun& run) override { Call(kFitStart, run); }
  void OnBatchEnd(TrainingRun& run) override { Call(kBatchEnd, run); }
  void OnEvaluationEnd(TrainingRun& run) override { Call(kEvaluationEnd, run); }
  void OnEpochEnd(TrainingRun& run) override { Call(kEpochEnd, run); }
  void OnFitEnd(TrainingRun& run) override { Call(kFitEnd, run); }
  void Call(Hook hook, TrainingRun& run) const {
    if (hook == hook_) action_(run, notes_);
  }

  const Hook hook_;
  const Action action_;
  const Notes notes_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_SUITES_MODELS_MODELS_H_
