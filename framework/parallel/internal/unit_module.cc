#include "lockstep/parallel/internal/unit_module.h"

#include <utility>

#include "lockstep/parallel/internal/unit.h"

namespace lockstep::internal::inline parallel {

UnitModule::UnitModule(std::shared_ptr<torch::nn::Module> module,
                       GroupPtr group, const ShardingOptions& options)
    : Module("lockstep::Sharded"),
      unit_(Unit::Make(module, std::move(group), options)) {
  train(module->is_training());
  register_module("module", std::move(module));
}

template <typename... Arguments>
void UnitModule::Convert(Arguments... arguments) {
  unit_->RequireIdle("to()");
  Module::to(arguments...);
  unit_->flat().AdoptReplacedData();
}

// NOLINTBEGIN(google-default-arguments)
void UnitModule::to(torch::Device device, torch::Dtype dtype,
                    bool non_blocking) {
  Convert(device, dtype, non_blocking);
}

void UnitModule::to(torch::Dtype dtype, bool non_blocking) {
  Convert(dtype, non_blocking);
}

void UnitModule::to(torch::Device device, bool non_blocking) {
  Convert(device, non_blocking);
}

void UnitModule::RequireWhole(const char* action) const {
  bool whole =
      unit_->state() == UnitState::kSummoned || !unit_->flat().sharded();
  for (const FlatParameter::Member& member : unit_->flat().members()) {
    whole = whole && member.tensor.sizes() == member.shape;
  }
  TORCH_CHECK(
      whole, action, ": this rank has only a shard of ", unit_->Name(),
      ". Use the checkpoints of \"lockstep/parallel/sharded_checkpoint.h\", "
      "or call it within a SummonFullParams");
}

void UnitModule::save(torch::serialize::OutputArchive& archive) const {
  RequireWhole("torch::save()");
  children().front()->save(archive);
}

void UnitModule::load(torch::serialize::InputArchive& archive) {
  RequireWhole("torch::load()");
  children().front()->load(archive);
}

std::shared_ptr<torch::nn::Module> UnitModule::clone(
    const std::optional<torch::Device>& /*device*/) const {
  TORCH_CHECK(false, "clone(): ", unit_->Name(),
              " is sharded. Build another model, and copy the values with "
              "GatherState and SetState");
}
// NOLINTEND(google-default-arguments)

// A parent's clone() calls this. It must throw too, or the clone would silently
// keep its new random weights.
void UnitModule::clone_(Module& other,
                        const std::optional<torch::Device>& device) {
  other.clone(device);
}

void UnitModule::pretty_print(std::ostream& out) const {
  out << name() << "(" << unit_->options().sharding
      << ", ranks=" << unit_->group()->getSize() << ")";
}

}  // namespace lockstep::internal::inline parallel
