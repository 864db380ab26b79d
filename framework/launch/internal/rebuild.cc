#include "lockstep/launch/internal/rebuild.h"

#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

#include "ATen/CPUGeneratorImpl.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "torch/nn/module.h"

namespace lockstep::internal::inline launch {
namespace {

struct ModuleState {
  std::map<std::string, CarriedTensor> tensors;
  std::map<std::string, bool> training;
};

std::map<std::string, at::Tensor> TensorsOf(const torch::nn::Module& module) {
  std::map<std::string, at::Tensor> tensors;
  for (const auto& item : module.named_parameters())
    tensors.insert(item.pair());
  for (const auto& item : module.named_buffers()) tensors.insert(item.pair());
  return tensors;
}

[[noreturn]] void RefuseDifference(const torch::nn::Module& module,
                                   std::string_view difference) {
  throw std::invalid_argument(
      absl::StrCat("the factory of ", module.name(),
                   " does not rebuild the module that was sent: ", difference,
                   ". Only values travel, so the factory must register all "
                   "members and tie all weights"));
}

template <typename Sent, typename Built>
void RequireSameNames(const torch::nn::Module& module, const Sent& sent,
                      const Built& built) {
  for (const auto& [name, value] : sent) {
    if (!built.contains(name))
      RefuseDifference(module, "it makes no \"" + name + "\"");
  }
  for (const auto& [name, value] : built) {
    if (!sent.contains(name)) {
      RefuseDifference(module,
                       "it makes \"" + name + "\", which the original lacks");
    }
  }
}

}  // namespace

void WriteModule(Writer& writer, const torch::nn::Module& module) {
  ModuleState state;
  for (const auto& [name, tensor] : TensorsOf(module))
    state.tensors[name] = {tensor};
  module.apply(torch::nn::Module::ConstNamedModuleApplyFunction(
      [&](const std::string& name, const torch::nn::Module& each) {
        state.training[name] = each.is_training();
      }));
  Write(writer, state);
}

void ReadModule(Reader& reader, torch::nn::Module& module) {
  const auto state = Read<ModuleState>(reader);
  const std::map<std::string, at::Tensor> own = TensorsOf(module);
  RequireSameNames(module, state.tensors, own);

  Reader::Placements sources;
  const auto require_one = [&](Reader::Placements& pairs,
                               const at::Tensor& from, const at::Tensor& to,
                               const std::string& name,
                               std::string_view where) {
    const auto& [earlier, earlier_name] =
        pairs
            .try_emplace(from.unsafeGetTensorImpl(), to.unsafeGetTensorImpl(),
                         name)
            .first->second;
    if (earlier == to.unsafeGetTensorImpl()) return;
    RefuseDifference(module, absl::StrCat("\"", earlier_name, "\" and \"", name,
                                          "\" are one tensor only in ", where));
  };
  for (const auto& [name, target] : own) {
    const at::Tensor& sent = state.tensors.at(name).tensor;
    require_one(reader.placements(), sent, target, name, "the original");
    require_one(sources, target, sent, name, "what it makes");
    // The module's members are handles to `target`, so only its data can be
    // replaced.
    if (target.is_leaf()) target.set_requires_grad(false);
    target.set_data(sent);
    if (target.is_leaf()) target.set_requires_grad(sent.requires_grad());
  }

  // Parents come first, and their train() also sets their children.
  module.apply(torch::nn::Module::NamedModuleApplyFunction(
      [&](const std::string& name, torch::nn::Module& each) {
        const auto found = state.training.find(name);
        if (found != state.training.end() &&
            found->second != each.is_training()) {
          each.train(found->second);
        }
      }));
}

void KeepingGenerator(absl::FunctionRef<void()> action) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  std::unique_lock lock(generator.mutex());
  const absl::Cleanup restore = [&, state = generator.get_state()] {
    lock.lock();
    generator.set_state(state);
  };
  lock.unlock();
  action();
}

void WriteRebuildable(Writer& writer, const Rebuildable& original) {
  if (writer.Object(original.object)) original.send(writer, original);
}

Rebuildable ReadRebuildable(Reader& reader) {
  std::shared_ptr<void>& slot = reader.Object();
  if (!slot) {
    slot = std::make_shared<Rebuildable>();
    Read<Receiver>(reader)(reader, *static_cast<Rebuildable*>(slot.get()));
  }
  const auto& rebuilt = *static_cast<const Rebuildable*>(slot.get());
  if (!rebuilt.object) {
    throw std::invalid_argument(
        "a Portable cannot be built again, as the state of one of its "
        "factory's arguments holds it");
  }
  return rebuilt;
}

}  // namespace lockstep::internal::inline launch
