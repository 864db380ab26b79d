// Two models with nested units, for tests of sharding. Without a recipe they
// are plain. Depend on "@lockstep//suites/models:sharding_models".

#ifndef LOCKSTEP_SUITES_MODELS_SHARDING_MODELS_H_
#define LOCKSTEP_SUITES_MODELS_SHARDING_MODELS_H_

#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <vector>

#include "lockstep/sharding_fixture.h"
#include "torch/nn/modules/embedding.h"
#include "torch/nn/modules/linear.h"
#include "torch/nn/modules/transformerlayer.h"

namespace lockstep {

// In all constructors, `options` has the device and dtype that layers get
// before they are wrapped.

// Linear 4→16, which is a unit, and Linear 16→16.
class NestedBlockImpl : public torch::nn::Module {
 public:
  NestedBlockImpl(const std::optional<UnitRecipe>& recipe,
                  const at::TensorOptions& options);
  at::Tensor forward(const at::Tensor& input) {
    return outer(inner(input).tanh());
  }

  MaybeSharded<torch::nn::Linear> inner;
  torch::nn::Linear outer;
};
TORCH_MODULE(NestedBlock);

// Linear 8→4, a unit of a NestedBlock, a unit of Linear 16→4, and Linear 4→8.
// It is not a unit itself. Of the world sizes 1 to 4, only 3 needs padding.
class NestedModelImpl : public torch::nn::Module {
 public:
  explicit NestedModelImpl(const std::optional<UnitRecipe>& recipe,
                           const at::TensorOptions& options = {});
  at::Tensor forward(const at::Tensor& input);

  torch::nn::Linear first;
  MaybeSharded<NestedBlock> block;
  MaybeSharded<torch::nn::Linear> narrow;
  torch::nn::Linear last;
};
TORCH_MODULE(NestedModel);

// Two encoder and two decoder layers, each a unit, without dropout. The output
// projection is tied to the embedding. The whole model is meant to be wrapped
// in a unit too.
class TransformerModelImpl : public torch::nn::Module {
 public:
  static constexpr int64_t kVocabulary = 23;
  static constexpr int64_t kWidth = 16;

  explicit TransformerModelImpl(const std::optional<UnitRecipe>& recipe,
                                const at::TensorOptions& options = {});

  // Takes tokens of shape [rows, positions], and returns scores of shape [rows,
  // positions, kVocabulary].
  at::Tensor forward(const at::Tensor& source, const at::Tensor& target);

  torch::nn::Embedding embedding;
  std::vector<MaybeSharded<torch::nn::TransformerEncoderLayer>> encoder;
  std::vector<MaybeSharded<torch::nn::TransformerDecoderLayer>> decoder;
  torch::nn::Linear projection = nullptr;
  at::Tensor offsets;  // A float buffer.
  at::Tensor ranking;  // An integer buffer.
};
TORCH_MODULE(TransformerModel);

enum class ExampleKind { kNested, kTransformer };
void PrintTo(ExampleKind kind, std::ostream* out);

// A common interface to both models.
struct ExampleModel {
  // The model, or the unit around it if its root is sharded.
  std::shared_ptr<torch::nn::Module> root;
  std::function<at::Tensor(const Batch&)> loss;

  const std::shared_ptr<torch::nn::Module>& ptr() const { return root; }
};

// Returns a model with the same initial values each time.
ExampleModel MakeExample(ExampleKind kind,
                         const std::optional<UnitRecipe>& recipe,
                         const at::TensorOptions& options = Device());

// Like MakeExample(), but the nested model's root is in a unit with
// Sharding::kNone, so that all gradients are averaged.
ExampleModel MakeTrainableExample(ExampleKind kind, const UnitRecipe& recipe,
                                  const at::TensorOptions& options = Device());

// Returns twelve different rows, which divide evenly among 1 to 4 ranks.
Batch ExampleBatch(ExampleKind kind,
                   const at::TensorOptions& options = Device(),
                   uint64_t seed = 0);

}  // namespace lockstep

#endif  // LOCKSTEP_SUITES_MODELS_SHARDING_MODELS_H_
