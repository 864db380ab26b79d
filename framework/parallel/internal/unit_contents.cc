#include "lockstep/parallel/internal/unit_contents.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "lockstep/parallel/internal/module_walk.h"
#include "lockstep/parallel/internal/ownership.h"
#include "lockstep/parallel/internal/unit.h"
#include "lockstep/parallel/internal/unit_module.h"
#include "torch/nn/module.h"

namespace lockstep::internal::inline parallel {
namespace {

// Throws if two parameters share memory, as they do after set_data(). Sharding
// would give each its own memory, and so untie them.
void RequireNoOverlap(const UnitContents& contents) {
  struct Extent {
    const char* end;
    const std::string* name;
  };
  std::multimap<const char*, Extent> extents;
  for (const auto& [name, tensor] : contents.parameters) {
    if (tensor.numel() == 0 || !tensor.is_non_overlapping_and_dense()) continue;
    const auto* start = static_cast<const char*>(tensor.const_data_ptr());
    extents.insert({start, {start + tensor.nbytes(), &name}});
  }
  const Extent* last = nullptr;
  for (const auto& [start, extent] : extents) {
    TORCH_CHECK(last == nullptr || last->end <= start, "Sharded: \"",
                *last->name, "\" and \"", *extent.name,
                "\" are two parameters on one memory, which sharding would "
                "untie. Tie them with lockstep::TieWeights");
    last = &extent;
  }
}

}  // namespace

UnitContents ContentsOf(const torch::nn::Module& module) {
  UnitContents contents;
  std::set<const void*> seen;
  const auto add = [&](const Submodule& submodule, const std::string& name,
                       const at::Tensor& tensor, NamedTensors& tensors) {
    if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second) {
      tensors.emplace_back(JoinPath(submodule.path, name), tensor);
    }
  };
  const std::vector<Submodule> submodules = Walk(module, Depth::kOutsideUnits);
  for (const Submodule& submodule : submodules) {
    for (const auto& item :
         submodule.module->named_parameters(/*recurse=*/false)) {
      add(submodule, item.key(), item.value(), contents.parameters);
    }
    for (const auto& item :
         submodule.module->named_buffers(/*recurse=*/false)) {
      add(submodule, item.key(), item.value(), contents.buffers);
    }
  }
  for (const auto& [name, weight] : WeightsInUse(submodules))
    add({}, name, weight, contents.borrowed);
  return contents;
}

void RequireShardable(const torch::nn::Module& module,
                      const UnitContents& contents) {
  TORCH_CHECK(module.as<UnitModule>() == nullptr,
              "Sharded: the module is a unit already");
  const std::vector<Submodule> submodules = Walk(module);
  const std::vector<Tie> ties = AllTies();
  for (const auto& [name, tensor] : contents.parameters) {
    if (const auto [owner, index] = OwnerOf(tensor); owner) {
      const auto bare =
          std::ranges::find(submodules, &owner->module(), &Submodule::module);
      TORCH_CHECK(bare == submodules.end() || bare->unit, "Sharded: \"", name,
                  "\" is in ", owner->Name(),
                  " already. Its parent must register and call the unit in "
                  "place of the module");
      const auto submodule =
          std::ranges::find(submodules, owner, &Submodule::unit);
      RefuseTie(
          name,
          submodule == submodules.end()
              ? c10::str('"', owner->NameOf(index), "\" of ", owner->Name())
              : c10::str('"',
                         JoinPath(submodule->path,
                                  owner->flat().members()[index].name),
                         '"'));
    }
    for (const Tie& tie : ties) {
      if (tie.source.is_same(tensor) &&
          std::ranges::count(submodules, tie.layer, &Submodule::module) == 0) {
        RefuseTie(tie.member_name, '"' + tie.source_name + '"');
      }
    }
    TORCH_CHECK(tensor.is_leaf(), "Sharded: the parameter \"", name,
                "\" was computed from others. Register a detached copy");
  }
  RequireOneDtypeAndDevice(contents.parameters);
  RequireNoOverlap(contents);
}

void RefuseTie(const std::string& name, const std::string& other) {
  TORCH_CHECK(false, "Sharded: \"", name, "\" and ", other,
              " are one weight, which would be used outside its unit. Keep it "
              "in a unit that holds both layers");
}

}  // namespace lockstep::internal::inline parallel
