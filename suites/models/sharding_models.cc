#include "suites/models/sharding_models.h"

#include <string>

#include "ATen/CPUGeneratorImpl.h"
#include "lockstep/parallel/tie_weights.h"

namespace lockstep {
namespace {

namespace nn = torch::nn;

template <typename Holder>
Holder With(const at::TensorOptions& options, Holder layer) {
  layer->to(options.device(), options.dtype().toScalarType());
  return layer;
}

template <typename Options>
Options LayerOptions() {
  return Options(TransformerModelImpl::kWidth, /*nhead=*/2)
      .dim_feedforward(8)
      .dropout(0);
}

at::Tensor LossOf(NestedModel& /*kind*/, auto& model, const Batch& batch) {
  return at::mse_loss(model(batch[0]), batch[1]);
}

at::Tensor LossOf(TransformerModel& /*kind*/, auto& model, const Batch& batch) {
  return at::cross_entropy_loss(model(batch[0], batch[1]).flatten(0, 1),
                                batch[2].flatten());
}

template <typename Model>
ExampleModel Make(const std::optional<UnitRecipe>& recipe,
                  const std::optional<UnitRecipe>& of_root,
                  const at::TensorOptions& options) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = generator.get_state();
  generator.set_current_seed(1);
  Model model(recipe, options);
  generator.set_state(state);
  if (!of_root) {
    return {model.ptr(), [model](const Batch& batch) mutable {
              return LossOf(model, model, batch);
            }};
  }
  Sharded unit(model, of_root->group, of_root->options);
  return {unit.ptr(), [model, unit](const Batch& batch) mutable {
            return LossOf(model, unit, batch);
          }};
}

}  // namespace

NestedBlockImpl::NestedBlockImpl(const std::optional<UnitRecipe>& recipe,
                                 const at::TensorOptions& options)
    : inner(*this, "inner", With(options, nn::Linear(4, 16)), recipe),
      outer(register_module("outer", With(options, nn::Linear(16, 16)))) {}

NestedModelImpl::NestedModelImpl(const std::optional<UnitRecipe>& recipe,
                                 const at::TensorOptions& options)
    : first(register_module("first", With(options, nn::Linear(8, 4)))),
      block(*this, "block", NestedBlock(recipe, options), recipe),
      narrow(*this, "narrow", With(options, nn::Linear(16, 4)), recipe),
      last(register_module("last", With(options, nn::Linear(4, 8)))) {}

at::Tensor NestedModelImpl::forward(const at::Tensor& input) {
  return last(narrow(block(first(input)).tanh()));
}

TransformerModelImpl::TransformerModelImpl(
    const std::optional<UnitRecipe>& recipe, const at::TensorOptions& options)
    : embedding(register_module(
          "embedding", With(options, nn::Embedding(kVocabulary, kWidth)))) {
  for (const std::string index : {"0", "1"}) {
    encoder.emplace_back(
        *this, "encoder" + index,
        With(options, nn::TransformerEncoderLayer(
                          LayerOptions<nn::TransformerEncoderLayerOptions>())),
        recipe);
  }
  for (const std::string index : {"0", "1"}) {
    decoder.emplace_back(
        *this, "decoder" + index,
        With(options, nn::TransformerDecoderLayer(
                          LayerOptions<nn::TransformerDecoderLayerOptions>())),
        recipe);
  }
  projection = register_module("projection",
                               With(options, nn::Linear(kWidth, kVocabulary)));
  TieWeights(*this, projection->weight, embedding->weight);
  offsets = register_buffer("offsets", at::arange(kWidth).sin().to(options));
  ranking = register_buffer(
      "ranking", at::arange(kVocabulary, options.dtype(at::kLong)).flip(0));
}

at::Tensor TransformerModelImpl::forward(const at::Tensor& source,
                                         const at::Tensor& target) {
  // LibTorch's layers take the position as the first dimension.
  at::Tensor memory = embedding(source.t()) + offsets;
  for (auto& layer : encoder) memory = layer(memory);
  at::Tensor hidden = embedding(target.t());
  for (auto& layer : decoder) hidden = layer(hidden, memory);
  return projection(hidden).transpose(0, 1) / 4 +
         ranking.to(hidden.scalar_type()) / kVocabulary;
}

void PrintTo(ExampleKind kind, std::ostream* out) {
  *out << (kind == ExampleKind::kNested ? "nested" : "transformer");
}

ExampleModel MakeExample(ExampleKind kind,
                         const std::optional<UnitRecipe>& recipe,
                         const at::TensorOptions& options) {
  return kind == ExampleKind::kNested
             ? Make<NestedModel>(recipe, std::nullopt, options)
             : Make<TransformerModel>(recipe, recipe, options);
}

ExampleModel MakeTrainableExample(ExampleKind kind, const UnitRecipe& recipe,
                                  const at::TensorOptions& options) {
  if (kind == ExampleKind::kTransformer)
    return MakeExample(kind, recipe, options);
  return Make<NestedModel>(
      recipe, UnitRecipe{recipe.group, {.sharding = Sharding::kNone}}, options);
}

Batch ExampleBatch(ExampleKind kind, const at::TensorOptions& options,
                   uint64_t seed) {
  constexpr int64_t kRows = 12;
  const at::Generator generator =
      at::make_generator<at::CPUGeneratorImpl>(seed);
  const auto numbers = [&] {
    return at::randn({kRows, 8}, generator, at::kFloat).to(options);
  };
  const auto tokens = [&](int64_t length) {
    return at::randint(TransformerModelImpl::kVocabulary, {kRows, length},
                       generator, at::kLong)
        .to(options.device());
  };
  return kind == ExampleKind::kNested ? Batch{numbers(), numbers()}
                                      : Batch{tokens(5), tokens(3), tokens(3)};
}

}  // namespace lockstep
