#include "lockstep/parallel/internal/ownership.h"

#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "absl/base/no_destructor.h"

namespace lockstep::internal::inline parallel {
namespace {

struct Owned {
  WeakTensor tensor;
  std::weak_ptr<Unit> unit;
  size_t index;
  bool sharded;
};

struct Tied {
  WeakTensor source;
  Tie tie;  // Its `source` is undefined, so as not to keep that alive.
  // Tells whether the layer is alive. Unset if it was still being constructed.
  std::optional<std::weak_ptr<const torch::nn::Module>> life;
};

struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, Owned> owned;
  size_t sweep_at = 1;
  std::vector<Tied> ties;
};

Registry& TheRegistry() {
  static absl::NoDestructor<Registry> registry;
  return *registry;
}

}  // namespace

void SetOwner(const at::Tensor& parameter, const ParameterOwner& owner,
              bool sharded) {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  if (registry.owned.size() >= registry.sweep_at) {
    std::erase_if(registry.owned, [](const auto& each) {
      return each.second.tensor.expired();
    });
    registry.sweep_at = 2 * registry.owned.size() + 1;
  }
  registry.owned.insert_or_assign(parameter.unsafeGetTensorImpl(),
                                  Owned{WeakTensor(parameter.getIntrusivePtr()),
                                        owner.unit, owner.index, sharded});
}

ParameterOwner OwnerOf(const at::Tensor& parameter) {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  const auto found = registry.owned.find(parameter.unsafeGetTensorImpl());
  if (found == registry.owned.end()) return {};
  ParameterOwner owner = {found->second.unit.lock(), found->second.index};
  TORCH_CHECK(owner.unit || !found->second.sharded,
              "Sharded: this model has only pieces of its parameters, and the "
              "unit that cut them is gone. Keep the Sharded<> alive, or take "
              "GatherState() while it is");
  return owner;
}

void NoteTie(Tie tie, std::weak_ptr<const torch::nn::Module> layer) {
  Tied tied = {WeakTensor(std::exchange(tie.source, {}).getIntrusivePtr()),
               std::move(tie)};
  if (!layer.expired()) tied.life = std::move(layer);
  const std::scoped_lock lock(TheRegistry().mutex);
  TheRegistry().ties.push_back(std::move(tied));
}

std::vector<Tie> AllTies() {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  std::erase_if(registry.ties, [](const Tied& each) {
    return each.source.expired() || (each.life && each.life->expired());
  });
  std::vector<Tie> ties;
  for (const Tied& each : registry.ties) {
    if (auto source = each.source.lock())
      ties.emplace_back(each.tie).source = at::Tensor(std::move(source));
  }
  return ties;
}

}  // namespace lockstep::internal::inline parallel
