#include "lockstep/parallel/internal/ownership.h"

#include <mutex>
#include <unordered_map>
#include <utility>

#include "absl/base/no_destructor.h"

namespace lockstep::internal {
namespace {

struct Entry {
  // While it is held, no other tensor gets the address.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  std::weak_ptr<Unit> unit;
  size_t index = 0;
  std::vector<Tie> ties;
};

struct Registry {
  Entry& EntryOf(const at::Tensor& tensor) {
    if (entries.size() >= sweep_at) {
      std::erase_if(entries, [](const auto& each) {
        return each.second.tensor.expired();
      });
      sweep_at = 2 * entries.size() + 1;
    }
    return entries
        .try_emplace(tensor.unsafeGetTensorImpl(),
                     Entry{decltype(Entry::tensor)(tensor.getIntrusivePtr())})
        .first->second;
  }

  const Entry* Find(const at::Tensor& tensor) const {
    const auto found = entries.find(tensor.unsafeGetTensorImpl());
    return found == entries.end() ? nullptr : &found->second;
  }

  std::mutex mutex;
  std::unordered_map<const void*, Entry> entries;
  size_t sweep_at = 1;
};

Registry& TheRegistry() {
  static absl::NoDestructor<Registry> registry;
  return *registry;
}

}  // namespace

void SetOwner(const at::Tensor& parameter, const Owner& owner) {
  const std::scoped_lock lock(TheRegistry().mutex);
  Entry& entry = TheRegistry().EntryOf(parameter);
  entry.unit = owner.unit;
  entry.index = owner.index;
}

Owner OwnerOf(const at::Tensor& parameter) {
  const std::scoped_lock lock(TheRegistry().mutex);
  const Entry* entry = TheRegistry().Find(parameter);
  return entry == nullptr ? Owner() : Owner{entry->unit.lock(), entry->index};
}

void NoteTie(const at::Tensor& source, Tie tie) {
  const std::scoped_lock lock(TheRegistry().mutex);
  TheRegistry().EntryOf(source).ties.push_back(std::move(tie));
}

std::vector<Tie> TiesTo(const at::Tensor& source) {
  const std::scoped_lock lock(TheRegistry().mutex);
  const Entry* entry = TheRegistry().Find(source);
  std::vector<Tie> ties = entry == nullptr ? std::vector<Tie>() : entry->ties;
  std::erase_if(ties,
                [](const Tie& tie) { return tie.life && tie.life->expired(); });
  return ties;
}

}  // namespace lockstep::internal
