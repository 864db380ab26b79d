#include "lockstep/train/internal/checkpoint.h"

#include "lockstep/internal/base/checked_file.h"
#include "lockstep/internal/base/or_throw.h"
#include "lockstep/parallel/internal/tensor_conversions.h"
#include "torch/csrc/jit/serialization/pickle.h"

namespace lockstep::internal::inline train {
namespace {

using Dict = c10::impl::GenericDict;
using Tensors = std::map<std::string, at::Tensor>;

constexpr FileFormat kFormat = {.kind = "lockstep-checkpoint", .version = 1};

// Binary strings are stored as uint8 tensors, because a pickled string must be
// valid UTF-8. This is the reverse of TensorOfBytes().
std::string ToBytes(const c10::IValue& value) {
  const at::Tensor& tensor = value.toTensor();
  return {tensor.data_ptr<uint8_t>(),
          tensor.data_ptr<uint8_t>() + tensor.numel()};
}

c10::IValue FromTensors(const Tensors& tensors) {
  c10::Dict<std::string, at::Tensor> dict;
  for (const auto& [name, tensor] : tensors)
    dict.insert(name, tensor.detach().cpu());
  return dict;
}

// Paths are stored relative to the checkpoint's folder, so that the folder can
// be moved.
std::filesystem::path FolderOf(const std::filesystem::path& path) {
  return std::filesystem::absolute(path).lexically_normal().parent_path();
}

}  // namespace

void WriteCheckpoint(const std::filesystem::path& path,
                     const Checkpoint& checkpoint) {
  const Progress& progress = checkpoint.progress;
  Tensors callbacks;
  for (const auto& [name, state] : checkpoint.callbacks)
    callbacks[name] = TensorOfBytes(state);
  Dict dict(c10::StringType::get(), c10::AnyType::get());
  dict.insert("weights", FromTensors(checkpoint.weights));
  dict.insert("optimizer", TensorOfBytes(checkpoint.optimizer));
  dict.insert("optimizer_class", checkpoint.optimizer_class);
  dict.insert("optimizer_groups", checkpoint.optimizer_groups);
  dict.insert("epochs", progress.epochs);
  dict.insert("steps", progress.steps);
  dict.insert("batches", progress.batches);
  dict.insert("data_order", progress.data_order);
  dict.insert("metrics", FromTensors(progress.metrics));
  dict.insert(
      "best_checkpoint",
      TensorOfBytes(progress.best_checkpoint.lexically_relative(FolderOf(path))
                        .native()));
  dict.insert("best_value", progress.best_value);
  dict.insert("generators", checkpoint.generators);
  dict.insert("callbacks", FromTensors(callbacks));
  const std::vector<char> bytes = torch::jit::pickle_save(dict);
  OrThrow(WriteCheckedFile(path, kFormat, {bytes.data(), bytes.size()}));
}

Checkpoint ReadCheckpoint(const std::filesystem::path& path) {
  const Dict dict = [&] {
    const std::string bytes = OrThrow(ReadCheckedFile(path, kFormat));
    return torch::jit::pickle_load({bytes.begin(), bytes.end()})
        .toGenericDict();
  }();
  const std::string best = ToBytes(dict.at("best_checkpoint"));
  Checkpoint checkpoint{
      .weights = TensorsOfDict(dict.at("weights")),
      .optimizer = ToBytes(dict.at("optimizer")),
      .optimizer_class = dict.at("optimizer_class").toStringRef(),
      .optimizer_groups = dict.at("optimizer_groups").toStringRef(),
      .progress = {.epochs = dict.at("epochs").toInt(),
                   .steps = dict.at("steps").toInt(),
                   .batches = dict.at("batches").toInt(),
                   .data_order = dict.at("data_order").toStringRef(),
                   .metrics = TensorsOfDict(dict.at("metrics")),
                   .best_checkpoint =
                       best.empty()
                           ? ""
                           : (FolderOf(path) / best).lexically_normal(),
                   .best_value = dict.at("best_value").toOptional<double>()},
      .generators = dict.at("generators").toTensorVector()};
  for (const auto& [name, state] : TensorsOfDict(dict.at("callbacks"))) {
    checkpoint.callbacks[name] = ToBytes(state);
  }
  return checkpoint;
}

}  // namespace lockstep::internal::inline train
