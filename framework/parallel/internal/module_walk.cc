#include "lockstep/parallel/internal/module_walk.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/parallel/gather.h"
#include "lockstep/parallel/internal/ownership.h"
#include "lockstep/parallel/internal/unit.h"
#include "lockstep/parallel/internal/unit_module.h"
#include "torch/nn/module.h"
#include "torch/nn/modules/embedding.h"
#include "torch/nn/modules/linear.h"

namespace lockstep::internal::inline parallel {
namespace {

using Units = std::vector<std::shared_ptr<Unit>>;

void Visit(Submodule submodule, Depth depth,
           std::vector<Submodule>& submodules) {
  if (const auto* wrapper = submodule.module->as<UnitModule>()) {
    if (depth == Depth::kOutsideUnits) return;
    submodule.unit = wrapper->unit();
    submodule.module = wrapper->children().front().get();
  }
  submodules.push_back(submodule);
  for (const auto& child : submodule.module->named_children()) {
    Visit({JoinPath(submodule.path, child.key()), child->get(), nullptr,
           submodule.depth + 1},
          depth, submodules);
  }
}

// Returns the weight of a Linear or an Embedding. People often tie these by
// assigning the handle, which named_parameters() does not show.
at::Tensor WeightInUse(const torch::nn::Module& module) {
  if (const auto* layer = module.as<torch::nn::Linear>()) return layer->weight;
  if (const auto* layer = module.as<torch::nn::Embedding>())
    return layer->weight;
  return {};
}

void AddOnce(const std::shared_ptr<Unit>& unit, Units& units) {
  if (unit && std::ranges::count(units, unit) == 0) units.push_back(unit);
}

Slot SlotOf(std::string name, const at::Tensor& tensor, bool is_buffer) {
  Slot slot = {std::move(name),
               tensor,
               is_buffer,
               tensor.sizes().vec(),
               {0, tensor.numel()}};
  const auto [unit, index] = OwnerOf(tensor);
  if (!unit || !unit->flat().sharded()) return slot;
  const std::vector<int64_t>& shape = unit->flat().members()[index].shape;
  // Check the shape too, because a summon may gather on rank 0 only.
  if (unit->state() != UnitState::kIdle && slot.shape == shape) return slot;
  const Piece piece = unit->flat().OwnPiece(index);
  slot.shape = shape;
  slot.held = {piece.in_parameter, piece.size};
  slot.sharded_by = unit;
  return slot;
}

}  // namespace

std::string JoinPath(std::string_view path, std::string_view name) {
  return absl::StrCat(path, path.empty() ? "" : ".", name);
}

std::vector<Submodule> Walk(const torch::nn::Module& root, Depth depth) {
  std::vector<Submodule> submodules;
  // Like Module::children(), this gives mutable access to what a const module
  // holds.
  Visit({"", const_cast<torch::nn::Module*>(&root), nullptr, 0}, depth,
        submodules);
  return submodules;
}

NamedTensors WeightsInUse(const std::vector<Submodule>& submodules) {
  NamedTensors weights;
  const std::vector<Tie> ties = AllTies();
  for (const Submodule& submodule : submodules) {
    for (const auto& item :
         submodule.module->named_parameters(/*recurse=*/false)) {
      weights.emplace_back(JoinPath(submodule.path, item.key()), item.value());
    }
    for (const Tie& tie : ties) {
      if (tie.layer == submodule.module)
        weights.emplace_back(JoinPath(submodule.path, tie.key), tie.source);
    }
    if (at::Tensor weight = WeightInUse(*submodule.module); weight.defined()) {
      weights.emplace_back(JoinPath(submodule.path, "weight"),
                           std::move(weight));
    }
  }
  return weights;
}

std::map<std::string, std::string> FirstNames(const torch::nn::Module& root) {
  std::map<const void*, std::string> names;
  for (const Slot& slot : SlotsOf(root))
    names[slot.tensor.unsafeGetTensorImpl()] = slot.name;
  std::map<std::string, std::string> first_names;
  for (const auto& [name, weight] : WeightsInUse(Walk(root))) {
    const auto first = names.find(weight.unsafeGetTensorImpl());
    if (first != names.end() && first->second != name)
      first_names[name] = first->second;
  }
  return first_names;
}

Units UnitsAround(const torch::nn::Module& root) {
  Units units;
  const std::vector<Submodule> submodules = Walk(root);
  for (const auto& [name, weight] : WeightsInUse(submodules))
    AddOnce(OwnerOf(weight).unit, units);
  for (const Submodule& submodule : submodules)
    std::erase(units, submodule.unit);
  return units;
}

Units UnitsOf(const torch::nn::Module& root, bool recurse) {
  Units units = UnitsAround(root);
  int within = -1;  // The depth of the outermost unit that we are in.
  for (const Submodule& submodule : Walk(root)) {
    if (submodule.depth <= within) within = -1;
    if (!submodule.unit || (!recurse && within >= 0)) continue;
    if (within < 0) within = submodule.depth;
    AddOnce(submodule.unit, units);
  }
  return units;
}

void RequireIdle(const torch::nn::Module& root, std::string_view action) {
  for (const std::shared_ptr<Unit>& unit : UnitsOf(root))
    unit->RequireIdle(action);
}

std::vector<Slot> SlotsOf(const torch::nn::Module& root) {
  std::vector<Slot> slots;
  std::set<const void*> seen;
  const std::vector<Submodule> submodules = Walk(root);
  for (const bool buffers : {false, true}) {
    for (const Submodule& submodule : submodules) {
      for (const auto& item :
           buffers ? submodule.module->named_buffers(/*recurse=*/false)
                   : submodule.module->named_parameters(/*recurse=*/false)) {
        if (!seen.insert(item->unsafeGetTensorImpl()).second) continue;
        slots.push_back(SlotOf(JoinPath(submodule.path, item.key()),
                               item.value(), buffers));
      }
    }
  }
  return slots;
}

std::vector<Slot> SlotsOutsideUnits(const torch::nn::Module& root) {
  if (UnitsOf(root).empty()) return {};
  std::vector<Slot> slots = SlotsOf(root);
  std::erase_if(slots, [](const Slot& slot) {
    return slot.is_buffer || !slot.tensor.defined() ||
           !slot.tensor.requires_grad() || OwnerOf(slot.tensor).unit;
  });
  return slots;
}

std::string NeverAveragedMessage(const Slot& slot) {
  return absl::StrCat(
      "the trainable parameter \"", slot.name,
      "\" is in no sharded unit, so its gradient is never averaged and each "
      "rank trains its own copy. Wrap the root in Sharded(), with "
      "Sharding::kNone to leave it whole, or freeze the parameter");
}

void RequireFit(std::string_view source,
                std::map<std::string, std::vector<int64_t>> shapes,
                const std::vector<Slot>& slots) {
  for (const Slot& slot : slots) {
    const auto entry = shapes.extract(slot.name);
    TORCH_CHECK(entry, source, " lacks \"", slot.name,
                "\", which the model has");
    TORCH_CHECK(entry.mapped() == slot.shape, source, " has \"", slot.name,
                "\" in the shape ", at::IntArrayRef(entry.mapped()),
                ", and the model in ", at::IntArrayRef(slot.shape));
  }
  TORCH_CHECK(shapes.empty(), source, " has \"", shapes.begin()->first,
              "\", which the model lacks");
}

at::Tensor GatherSlot(const Slot& slot, const at::Tensor& piece) {
  if (!slot.sharded_by) {
    return piece.detach().to(at::kCPU, piece.scalar_type(),
                             /*non_blocking=*/false,
                             /*copy=*/true, at::MemoryFormat::Contiguous);
  }
  const GroupPtr& group = slot.sharded_by->group();
  return GatherAndConcat(piece.to(DeviceFor(group, piece.device())),
                         Backprop::kNone, group)
      .cpu()
      .view(slot.shape);
}

at::Tensor CutToSlot(const Slot& slot, const at::Tensor& whole) {
  if (!slot.sharded_by) return whole;
  return whole.reshape({-1}).narrow(0, slot.held.start, slot.held.size);
}

}  // namespace lockstep::internal::inline parallel
