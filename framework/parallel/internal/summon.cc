// Implements SummonFullParams and Apply() of sharded_access.h.

#include <exception>
#include <functional>
#include <utility>

#include "ATen/ATen.h"
#include "lockstep/parallel/internal/collectives.h"
#include "lockstep/parallel/internal/module_walk.h"
#include "lockstep/parallel/internal/unit.h"
#include "lockstep/parallel/sharded_access.h"

namespace lockstep {
namespace internal::inline parallel {

// Keeps one unit in the summoned state while it lives. Gather() points the
// parameters at a gathered copy, and WriteBack() copies this rank's pieces of
// that into the shard. The destructor points the parameters at the shard again.
class SummonedUnit {
 public:
  SummonedUnit(std::shared_ptr<Unit> unit, const SummonOptions& options)
      : unit_(std::move(unit)),
        options_(options),
        ticket_(unit_->Enter(UnitState::kSummoned, "SummonFullParams")) {}
  SummonedUnit(const SummonedUnit&) = delete;
  SummonedUnit& operator=(const SummonedUnit&) = delete;

  ~SummonedUnit() {
    unit_->Leave(ticket_);
    for (size_t i = 0; i < saved_.size(); ++i) {
      saved_[i].restore_accumulator();
      if (options_.with_grads) Parameter(i).mutable_grad() = saved_[i].gradient;
    }
  }

  // Every rank of the unit's group must call this.
  void Gather() {
    const NoAutogradScope no_autograd;
    const FlatParameter& flat = unit_->flat();
    if (flat.members().empty()) return;
    if (flat.sharded())
      unit_->CheckOrder(options_.with_grads ? "a summon with gradients"
                                            : "a summon");
    const std::vector<at::Tensor> parts = WholeOf(flat.shard());
    const std::vector<at::Tensor> gradients =
        options_.with_grads ? GatherGradients() : std::vector<at::Tensor>();
    if (!GetsWhole()) return;
    flat.PointAt(parts);
    for (size_t i = 0; i < parts.size(); ++i) {
      saved_.push_back({DetachAccumulator(Parameter(i)), Parameter(i).grad()});
      if (options_.with_grads) Parameter(i).mutable_grad() = gradients[i];
    }
  }

  void RequireSameShapes() const {
    for (size_t i = 0; i < saved_.size(); ++i) {
      const at::IntArrayRef shape = unit_->flat().members()[i].shape;
      const at::Tensor gradient =
          options_.with_grads ? Parameter(i).grad() : at::Tensor();
      TORCH_CHECK(Parameter(i).sizes() == shape &&
                      (!gradient.defined() || gradient.sizes() == shape),
                  "SummonFullParams: \"", unit_->NameOf(i),
                  "\" or its gradient no longer has the shape ", shape,
                  ", so the changes are dropped");
    }
  }

  void WriteBack() {
    const NoAutogradScope no_autograd;
    const FlatParameter& flat = unit_->flat();
    const std::vector<at::Tensor> pieces = flat.PiecesOf(flat.shard());
    for (size_t i = 0; i < saved_.size(); ++i) {
      pieces[i].copy_(flat.PieceOf(i, Parameter(i)));
      if (!options_.with_grads) continue;
      const at::Tensor gradient = Parameter(i).grad();
      saved_[i].gradient = gradient.defined()
                               ? at::empty_like(pieces[i]).copy_(
                                     flat.PieceOf(i, gradient.to_dense()))
                               : at::Tensor();
    }
  }

 private:
  // What a parameter had before the summon, and gets back after it.
  struct Saved {
    std::function<void()> restore_accumulator;
    at::Tensor gradient;
  };

  const at::Tensor& Parameter(size_t index) const {
    return unit_->flat().members()[index].tensor;
  }

  bool GetsWhole() const {
    return !options_.rank0_only || unit_->group()->getRank() == 0;
  }

  std::vector<at::Tensor> WholeOf(const at::Tensor& shard) const {
    const FlatParameter& flat = unit_->flat();
    const at::Tensor whole = flat.NewWhole();
    flat.Gather(shard, whole);
    return flat.PartsOf(options_.offload_to_cpu && GetsWhole() ? whole.cpu()
                                                               : whole);
  }

  // A gradient that is defined on some rank is returned as defined on all.
  std::vector<at::Tensor> GatherGradients() const {
    const FlatParameter& flat = unit_->flat();
    const at::Tensor shard = at::zeros_like(flat.shard());
    const std::vector<at::Tensor> pieces = flat.PiecesOf(shard);
    at::Tensor holders = at::zeros({1, std::ssize(pieces)}, at::kInt);
    for (int64_t i = 0; i < std::ssize(pieces); ++i) {
      if (!Parameter(i).grad().defined()) continue;
      pieces[i].copy_(Parameter(i).grad());
      holders[0][i] = 1;
    }
    holders = flat.sharded()
                  ? SumOwnRow(holders.to(shard.device()), unit_->group()).cpu()
                  : holders[0];
    std::vector<at::Tensor> gradients = WholeOf(shard);
    for (int64_t i = 0; i < std::ssize(pieces); ++i) {
      if (holders[i].item<int>() == 0) gradients[i].reset();
    }
    return gradients;
  }

  const std::shared_ptr<Unit> unit_;
  const SummonOptions options_;
  const uint64_t ticket_;
  std::vector<Saved> saved_;  // Empty unless the parameters are whole here.
};

}  // namespace internal::inline parallel

namespace {

using internal::SummonedUnit;
using Summoned = std::vector<std::unique_ptr<SummonedUnit>>;

void Summon(const std::shared_ptr<internal::Unit>& unit,
            const SummonOptions& options, Summoned& summoned) {
  summoned.push_back(std::make_unique<SummonedUnit>(unit, options));
  summoned.back()->Gather();
}

void WriteBack(const Summoned& summoned) {
  for (const auto& unit : summoned) unit->RequireSameShapes();
  for (const auto& unit : summoned) unit->WriteBack();
}

using NamedFunction =
    std::function<void(const std::string&, torch::nn::Module&)>;

// Visits places[first] and all below it, and returns the index after those.
size_t ApplyFrom(const std::vector<internal::Submodule>& submodules,
                 size_t first, const NamedFunction& function) {
  const internal::Submodule& submodule = submodules[first];
  Summoned summoned;
  if (submodule.unit) Summon(submodule.unit, {}, summoned);
  function(submodule.path, *submodule.module);
  size_t next = first + 1;
  while (next < submodules.size() && submodules[next].depth > submodule.depth) {
    next = ApplyFrom(submodules, next, function);
  }
  WriteBack(summoned);
  return next;
}

}  // namespace

SummonFullParams::SummonFullParams(torch::nn::Module& root,
                                   const SummonOptions& options)
    : writeback_(options.writeback), exceptions_(std::uncaught_exceptions()) {
  TORCH_CHECK(
      !options.writeback || !options.rank0_only,
      "SummonFullParams: writeback cannot go with rank0_only, as the other "
      "ranks would not get rank 0's changes. Set writeback to false");
  internal::RequireIdle(root, "SummonFullParams");
  for (const auto& unit : internal::UnitsOf(root, options.recurse))
    Summon(unit, options, units_);
}

SummonFullParams::~SummonFullParams() noexcept(false) {
  if (writeback_ && std::uncaught_exceptions() == exceptions_)
    WriteBack(units_);
}

void Apply(torch::nn::Module& root, const NamedFunction& function) {
  internal::RequireIdle(root, "Apply");
  Summoned around;
  for (const auto& unit : internal::UnitsAround(root)) Summon(unit, {}, around);
  // This keeps the modules alive even if `function` replaces one.
  std::vector<std::shared_ptr<torch::nn::Module>> alive =
      root.modules(/*include_self=*/false);
  ApplyFrom(internal::Walk(root), 0, function);
  WriteBack(around);
}

void Apply(torch::nn::Module& root,
           const std::function<void(torch::nn::Module&)>& function) {
  Apply(root, [&](const std::string& /*name*/, torch::nn::Module& module) {
    function(module);
  });
}

}  // namespace lockstep
