#include "lockstep/expect/internal/leaves.h"

#include <algorithm>
#include <functional>

#include "ATen/ATen.h"
#include "absl/crc/crc32c.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "lockstep/parallel/internal/module_walk.h"
#include "lockstep/parallel/internal/tensor_conversions.h"

namespace lockstep::internal::inline expect {

std::string Quoted(std::string_view text) {
  return absl::StrCat("\"", absl::Utf8SafeCEscape(text), "\"");
}

std::string BytesText(const void* bytes, size_t size) {
  return "the bytes " +
         absl::BytesToHexString({static_cast<const char*>(bytes), size});
}

void AddModule(const torch::nn::Module& module, const std::string& path,
               Leaves& leaves) {
  for (const Slot& slot : SlotsOf(module)) {
    const std::string name = path + "." + absl::Utf8SafeCEscape(slot.name);
    leaves.push_back(slot.sharded_by ? Leaf{name, {}, "a shard", Leaf::kShard}
                                     : Leaf{name, slot.tensor});
  }
}

void AddArray(const void* data, size_t size, at::ScalarType dtype,
              const std::string& path, Leaves& leaves) {
  leaves.push_back({path, at::from_blob(const_cast<void*>(data),
                                        {static_cast<int64_t>(size)}, dtype)
                              .clone()});
}

at::Tensor PlainElements(const at::Tensor& tensor) {
  return Elements(tensor).resolve_conj().resolve_neg().clone(
      at::MemoryFormat::Contiguous);
}

bool LacksItsTensors(const Leaves& leaves) {
  const auto count = [&](Leaf::Role role) {
    return std::ranges::count(leaves, role, &Leaf::role);
  };
  if (std::ranges::any_of(leaves, &at::Tensor::defined, &Leaf::tensor))
    return false;
  // A single undefined tensor beside plain values, as in a struct, may be
  // intended.
  return leaves.empty() || count(Leaf::kAbsentInList) > 0 ||
         count(Leaf::kAbsent) > (count(Leaf::kValue) > 0 ? 1 : 0);
}

std::string Summary(const Leaf& leaf) {
  if (!leaf.tensor.defined()) return leaf.text;
  const at::Tensor elements = PlainElements(leaf.tensor);
  const std::string_view bytes = BytesOf(elements);
  // The digest has 96 bits. It does not use absl::Hash, whose seed differs
  // between spawned ranks.
  return absl::StrCat(TypeText(leaf.tensor), "\t",
                      std::hash<std::string_view>()(bytes), "-",
                      static_cast<uint32_t>(absl::ComputeCrc32c(bytes)));
}

std::string Summary(const Leaves& leaves) {
  std::string text;
  for (const Leaf& leaf : leaves)
    absl::StrAppend(&text, leaf.path, "\t", Summary(leaf), "\n");
  return text;
}

}  // namespace lockstep::internal::inline expect
