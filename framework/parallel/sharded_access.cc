#include "lockstep/parallel/sharded_access.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ATen/ATen.h"
#include "lockstep/parallel/internal/collectives.h"
#include "lockstep/parallel/internal/module_walk.h"
#include "lockstep/parallel/internal/unit.h"

namespace lockstep {
namespace {

using internal::Slot;

// The norms of the gradients that are sharded over one group. The norm of those
// norms, over all ranks, is the norm of the whole gradients.
struct Norms {
  // Any unit of that group. Null for the gradients that are not sharded.
  std::shared_ptr<internal::Unit> unit;
  std::vector<at::Tensor> of_parts;
};

at::Tensor Join(const std::vector<at::Tensor>& norms, double norm_type) {
  std::vector<at::Tensor> all = {at::zeros({}, at::kDouble)};
  for (const at::Tensor& norm : norms)
    all.push_back(norm.to(at::kCPU, at::kDouble));
  return at::linalg_vector_norm(at::stack(all), norm_type);
}

at::Tensor NormOf(const at::Tensor& gradient, double norm_type) {
  const at::Tensor dense = gradient.to_dense();
  return at::linalg_vector_norm(
      dense, norm_type, std::nullopt, /*keepdim=*/false,
      c10::promoteTypes(dense.scalar_type(), at::kFloat));
}

}  // namespace

ModelState GatherState(const torch::nn::Module& root) {
  internal::RequireIdle(root, "GatherState");
  ModelState state;
  for (const auto& unit : internal::UnitsOf(root)) {
    if (unit->flat().sharded()) unit->CheckOrder("GatherState");
  }
  for (const Slot& slot : internal::SlotsOf(root)) {
    state[slot.name] = internal::GatherSlot(slot, slot.tensor);
  }
  return state;
}

void SetState(torch::nn::Module& root, const ModelState& state) {
  internal::RequireIdle(root, "SetState");
  const std::vector<Slot> slots = internal::SlotsOf(root);
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const auto& [name, tensor] : state) {
    TORCH_CHECK(tensor.defined(), "SetState: \"", name, "\" is undefined");
    shapes[name] = tensor.sizes().vec();
  }
  internal::RequireFit("SetState: the state", shapes, slots);
  const at::NoGradGuard no_grad;
  for (const Slot& slot : slots)
    slot.tensor.copy_(internal::CutToSlot(slot, state.at(slot.name)));
}

double ClipGradNorm(torch::nn::Module& root, double max_norm,
                    double norm_type) {
  TORCH_CHECK(
      max_norm >= 0 && norm_type > 0, "ClipGradNorm: max_norm is ", max_norm,
      " and norm_type is ", norm_type,
      ". The first cannot be negative, and the second must be positive");
  internal::RequireIdle(root, "ClipGradNorm");
  const std::vector<Slot> outside = internal::SlotsOutsideUnits(root);
  TORCH_CHECK(outside.empty(),
              "ClipGradNorm: ", NeverAveragedMessage(outside[0]));
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  std::vector<Norms> by_group(1);
  for (const Slot& slot : internal::SlotsOf(root)) {
    if (slot.is_buffer) continue;
    auto norms = std::ranges::find_if(by_group, [&](const Norms& each) {
      return each.unit && slot.sharded_by
                 ? each.unit->group() == slot.sharded_by->group()
                 : each.unit == slot.sharded_by;
    });
    if (norms == by_group.end())
      norms = by_group.insert(norms, {slot.sharded_by});
    const at::Tensor& gradient = slot.tensor.grad();
    if (!gradient.defined() || gradient.numel() == 0) continue;
    gradients.push_back(gradient);
    norms->of_parts.push_back(NormOf(gradient, norm_type));
  }

  std::vector<at::Tensor> totals;
  for (const auto& [unit, of_parts] : by_group) {
    totals.push_back(Join(of_parts, norm_type));
    if (!unit) continue;
    // The norms are gathered and not reduced, because a backend's maximum may
    // lose a NaN.
    unit->CheckOrder("ClipGradNorm");
    const at::Tensor own = totals.back().to(unit->flat().shard().device());
    const at::Tensor all = at::empty({unit->group()->getSize()}, own.options());
    internal::AllGatherFlat(all, own, unit->group());
    totals.back() = at::linalg_vector_norm(all.cpu(), norm_type);
  }
  const double norm = Join(totals, norm_type).item<double>();
  constexpr double kLibTorchsEpsilon = 1e-6;
  if (const double scale = max_norm / (norm + kLibTorchsEpsilon);
      !(scale >= 1)) {
    for (const at::Tensor& gradient : gradients) gradient.mul_(scale);
  }
  return norm;
}

}  // namespace lockstep
