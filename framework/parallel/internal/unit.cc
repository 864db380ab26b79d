#include "lockstep/parallel/internal/unit.h"

#include <malloc.h>

#include <atomic>
#include <utility>

#include "absl/strings/strip.h"
#include "lockstep/parallel/internal/collectives.h"
#include "lockstep/parallel/internal/module_walk.h"
#include "lockstep/parallel/internal/ownership.h"
#include "lockstep/parallel/internal/unit_contents.h"
#include "torch/csrc/autograd/function.h"
#include "torch/csrc/autograd/graph_task.h"
#include "torch/nn/module.h"

namespace lockstep::internal::inline parallel {
namespace {

thread_local int forwards_on_this_thread = 0;

bool InABackward() { return torch::autograd::get_current_graph_task_id() >= 0; }

// Throws unless `unit`, in `state`, can begin `action`, which leads to the
// state `next`.
void RequireAllowed(std::string_view action, const Unit& unit, UnitState state,
                    UnitState next) {
  // In the order of the enumerators.
  constexpr std::pair<const char*, const char*> kWords[] = {
      {"idle", ""},
      {"forward", "the forward"},
      {"backward", "the backward"},
      {"summoned", "the SummonFullParams or Apply"}};
  const auto& [name, scope] = kWords[static_cast<size_t>(state)];
  const bool backward = next == UnitState::kBackward;
  TORCH_CHECK(state == UnitState::kIdle || (backward && state == next), action,
              ": ", unit.Name(), " is expected to be in states {idle",
              backward ? ", backward" : "", "}, but is in state ", name,
              ". Wait until ", scope, " has ended");
}

// glibc keeps the pages of large blocks that were freed, and cannot give them
// to the next aligned request of the same size. Left alone, a rank would grow
// as large as without sharding.
void TrimHeapAfter(const FlatParameter& flat, const c10d::ProcessGroup& group) {
  constexpr size_t kWorthIt = size_t{4} << 20;
  if (flat.sharded() && flat.shard().is_cpu() &&
      flat.shard().nbytes() * group.getSize() >= kWorthIt)
    malloc_trim(0);
}

}  // namespace

std::shared_ptr<Unit> Unit::Make(std::shared_ptr<torch::nn::Module> module,
                                 GroupPtr group,
                                 const ShardingOptions& options) {
  TORCH_CHECK(module && group, "Sharded needs a module and a group, and the ",
              module ? "group is null. Is this rank in it?" : "module is null");
  const NoAutogradScope no_autograd;
  const UnitContents contents = ContentsOf(*module);
  RequireShardable(*module, contents);
  const c10::Device device = contents.parameters.empty()
                                 ? c10::Device(c10::kCPU)
                                 : contents.parameters[0].second.device();
  RequireSameStep("the making of a unit", device, group);
  RequireSameStructure(
      contents.parameters, contents.buffers,
      c10::str("{sharding ", options.sharding, ", broadcast_buffers ",
               options.broadcast_buffers, ", check_order ", options.check_order,
               "}"),
      group);

  const std::shared_ptr<Unit> unit(new Unit);
  unit->module_ = std::move(module);
  unit->group_ = std::move(group);
  unit->options_ = options;
  unit->borrowed_ = contents.borrowed;
  unit->RequireTiedWeightsGathered();

  static std::atomic<int64_t> count = 0;
  const at::Tensor number =
      at::full({1}, ++count, at::device(device).dtype(at::kLong));
  std::vector<at::Tensor> values = {number};
  for (const NamedTensors* tensors :
       {&contents.parameters, &contents.buffers}) {
    for (const auto& [name, tensor] : *tensors) values.push_back(tensor);
  }
  TakeFromFirstRank(values, unit->group_);
  unit->number_ = number.item<int64_t>();
  unit->flat_.emplace(contents.parameters, unit->group_,
                      options.sharding != Sharding::kNone);
  for (size_t i = 0; i < contents.parameters.size(); ++i) {
    SetOwner(contents.parameters[i].second, {unit, i}, unit->flat_->sharded());
  }
  TrimHeapAfter(*unit->flat_, *unit->group_);
  for (const Submodule& submodule : Walk(*unit->module_)) {
    if (submodule.unit) submodule.unit->path_ = submodule.path;
  }
  return unit;
}

std::string Unit::Name() const {
  const std::string& type = module_->name();
  return c10::str(
      "unit ", number_, " (", path_.empty() ? "" : '"' + path_ + "\", ",
      absl::StripSuffix(absl::StripPrefix(type, "torch::nn::"), "Impl"), ")");
}

std::string Unit::NameOf(size_t parameter) const {
  return JoinPath(path_, flat_->members()[parameter].name);
}

UnitState Unit::state() {
  const std::scoped_lock lock(mutex_);
  // The backward has thrown, and autograd has not yet released its graph.
  if (state_ == UnitState::kBackward && !InABackward()) LeaveLocked();
  return state_;
}

void Unit::RequireIdle(std::string_view action) {
  UnitState now = state();
  if (now == UnitState::kIdle && InABackward()) now = UnitState::kBackward;
  if (now == UnitState::kIdle && forwards_on_this_thread > 0)
    now = UnitState::kForward;
  RequireAllowed(action, *this, now, UnitState::kIdle);
  flat_->AdoptReplacedData();
}

uint64_t Unit::Enter(UnitState next, std::string_view action) {
  RequireAllowed(action, *this, state(), next);
  const std::scoped_lock lock(mutex_);
  if (state_ == UnitState::kBackward) {
    TORCH_CHECK(takeover_allowed_, "Sharded: the backwards of two calls of ",
                Name(),
                " overlap. Keep the graph between units on one device, and "
                "recompute only whole units");
    LeaveLocked();
  }
  takeover_allowed_ = false;
  flat_->AdoptReplacedData();
  state_ = next;
  if (next == UnitState::kForward) ++forwards_on_this_thread;
  return ++ticket_;
}

void Unit::Leave(uint64_t ticket) {
  const std::scoped_lock lock(mutex_);
  if (ticket == ticket_ && state_ != UnitState::kIdle) LeaveLocked();
}

void Unit::LeaveLocked() {
  if (state_ == UnitState::kForward) --forwards_on_this_thread;
  state_ = UnitState::kIdle;
  flat_->PointAt(flat_->PiecesOf(flat_->shard()));
  if (to_free_.defined()) FreeMemory(std::exchange(to_free_, at::Tensor()));
  TrimHeapAfter(*flat_, *group_);
}

void Unit::CheckOrder(std::string_view step) const {
  if (!options_.check_order) return;
  RequireSameStep(c10::str(step, " of ", Name()), flat_->shard().device(),
                  group_);
}

void Unit::RequireTiedWeightsGathered() const {
  for (const auto& [name, tensor] : borrowed_) {
    const auto [owner, index] = OwnerOf(tensor);
    if (!owner || owner->state() == UnitState::kForward) continue;
    RefuseTie(JoinPath(path_, name),
              c10::str('"', owner->NameOf(index), "\" of ", owner->Name()));
  }
}

void Unit::PrepareForward(bool training) {
  RequireTiedWeightsGathered();
  std::vector<at::Tensor> buffers;
  for (const Submodule& submodule : Walk(*module_, Depth::kOutsideUnits)) {
    for (const auto& item :
         submodule.module->named_parameters(/*recurse=*/false)) {
      TORCH_CHECK(
          OwnerOf(item.value()).unit.get() == this, "Sharded: \"",
          JoinPath(submodule.path, item.key()), "\" was added to ", Name(),
          " after it was wrapped, so its gradient would not be averaged");
    }
    for (const auto& item :
         submodule.module->named_buffers(/*recurse=*/false)) {
      buffers.push_back(item.value());
    }
  }
  if (!training || !options_.broadcast_buffers || buffers.empty()) return;
  CheckOrder("the buffers");
  TakeFromFirstRank(buffers, group_);
}

at::Tensor Unit::GatherForForward() {
  if (!flat_->sharded() || flat_->members().empty()) return flat_->shard();
  at::Tensor whole;
  if (const auto kept = kept_ ? kept_->lock() : nullptr)
    whole = at::Tensor(kept);
  if (!whole.defined() || whole.dtype() != flat_->shard().dtype() ||
      whole.device() != flat_->shard().device()) {
    whole = flat_->NewWhole();
  }
  if (options_.sharding == Sharding::kGradientsAndOptimizer) {
    kept_.emplace(whole.getIntrusivePtr());
  }
  // Gather even into a tensor that was kept, because other ranks may no longer
  // have theirs.
  CheckOrder("the forward");
  flat_->Gather(flat_->shard(), whole);
  return whole;
}

}  // namespace lockstep::internal::inline parallel
