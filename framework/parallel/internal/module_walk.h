// Lists the modules, parameters and buffers of a model under the names that
// they would have without the wrappers of sharded units.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_MODULE_WALK_H_
#define LOCKSTEP_PARALLEL_INTERNAL_MODULE_WALK_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/parallel/internal/replicas.h"
#include "lockstep/parallel/internal/shard_layout.h"

namespace lockstep::internal::inline parallel {

class Unit;

// "encoder" and "weight" give "encoder.weight".
std::string JoinPath(std::string_view path, std::string_view name);

struct Submodule {
  std::string path;  // Its path in the plain model. Empty for the root.
  torch::nn::Module* module;
  std::shared_ptr<Unit> unit;  // The unit that directly wraps it, if any.
  int depth;
};

enum class Depth { kAll, kOutsideUnits };

// Returns `root` and all modules below it, in the order of Module::apply().
std::vector<Submodule> Walk(const torch::nn::Module& root,
                            Depth depth = Depth::kAll);

// Returns the parameters of `submodules`, and the weights of other modules that
// they use through a tie. A weight may be listed several times.
NamedTensors WeightsInUse(const std::vector<Submodule>& submodules);

// Maps each further name of a tied parameter to the name that SlotsOf() gives
// it.
std::map<std::string, std::string> FirstNames(const torch::nn::Module& root);

// Returns the units outside `root` that own a weight that it uses.
std::vector<std::shared_ptr<Unit>> UnitsAround(const torch::nn::Module& root);

// Returns UnitsAround(root), and then the units within `root`, outer ones
// first. With `recurse` off, it leaves out those nested in another unit within
// `root`.
std::vector<std::shared_ptr<Unit>> UnitsOf(const torch::nn::Module& root,
                                           bool recurse = true);

// Calls Unit::RequireIdle() on each of UnitsOf(root).
void RequireIdle(const torch::nn::Module& root, std::string_view action);

// A parameter or a buffer of a model, and how much of it this rank holds.
struct Slot {
  std::string name;
  at::Tensor tensor;
  bool is_buffer = false;
  std::vector<int64_t> shape;  // The shape of the whole tensor.
  Span held;                   // Which elements of the whole `tensor` has.
  // The unit that owns `tensor`, if that is only this rank's piece. Otherwise
  // null.
  std::shared_ptr<Unit> sharded_by;
};

// Returns the parameters and then the buffers, each once, under its first name.
std::vector<Slot> SlotsOf(const torch::nn::Module& root);

// The trainable parameters that lie in no unit, if `root` has units. Nothing
// averages their gradients.
std::vector<Slot> SlotsOutsideUnits(const torch::nn::Module& root);

// The error message for one of SlotsOutsideUnits(), which says how to fix it.
std::string NeverAveragedMessage(const Slot& slot);

// Throws c10::Error, which begins with `source`, unless `shapes` has the names
// and shapes of `slots`.
void RequireFit(std::string_view source,
                std::map<std::string, std::vector<int64_t>> shapes,
                const std::vector<Slot>& slots);

// Returns a CPU copy of the whole tensor of which this rank holds `piece`.
// `piece` must be split as `slot.tensor` is. This is a collective if the slot
// is sharded.
at::Tensor GatherSlot(const Slot& slot, const at::Tensor& piece);

// What this rank holds of `whole`, shaped as `slot.tensor`.
at::Tensor CutToSlot(const Slot& slot, const at::Tensor& whole);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_MODULE_WALK_H_
