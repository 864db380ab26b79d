// A model as it would be without its units' wrappers.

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
  std::string path;  // As in the plain model. Empty for the root.
  torch::nn::Module* module;
  std::shared_ptr<Unit> unit;  // The one right around it, if there is one.
  int depth;
};

enum class Depth { kAll, kOutsideUnits };

// The modules, in the order of LibTorch's Module::apply().
std::vector<Submodule> Walk(const torch::nn::Module& root,
                            Depth depth = Depth::kAll);

// The parameters of `submodules`, and what their layers use of others through a
// tie. One may be there several times.
NamedTensors WeightsInUse(const std::vector<Submodule>& submodules);

// For each further name of a tied parameter, the one that SlotsOf() gives it.
std::map<std::string, std::string> FirstNames(const torch::nn::Module& root);

// The units outside `root` that have a weight that it uses.
std::vector<std::shared_ptr<Unit>> UnitsAround(const torch::nn::Module& root);

// Those, and then the units of `root`, outer ones first. With `recurse` off,
// only the outermost of the latter.
std::vector<std::shared_ptr<Unit>> UnitsOf(const torch::nn::Module& root,
                                           bool recurse = true);

// Unit::RequireIdle() for all of UnitsOf(root).
void RequireIdle(const torch::nn::Module& root, std::string_view action);

// A parameter or a buffer.
struct Slot {
  std::string name;
  at::Tensor tensor;
  bool is_buffer = false;
  std::vector<int64_t> shape;  // Of the whole.
  Span held;                   // Which of its elements `tensor` has.
  // Set if `tensor` is one rank's piece, of this unit.
  std::shared_ptr<Unit> sharded_by;
};

// Each tensor once, under its first name.
std::vector<Slot> SlotsOf(const torch::nn::Module& root);

// The trainable parameters that lie in no unit, if `root` has units. Nothing
// averages their gradients.
std::vector<Slot> SlotsOutsideUnits(const torch::nn::Module& root);

// The text of the error for one of those, which says what to do.
std::string NeverAveragedMessage(const Slot& slot);

// Throws c10::Error, which begins with `source`, unless `shapes` has the names
// and shapes of `slots`.
void RequireFit(std::string_view source,
                std::map<std::string, std::vector<int64_t>> shapes,
                const std::vector<Slot>& slots);

// The whole of which `piece` is this rank's part, as `slot.tensor` is of the
// slot's. A copy on the CPU. Collective if the slot is cut.
at::Tensor GatherSlot(const Slot& slot, const at::Tensor& piece);

// What this rank holds of `whole`, shaped as `slot.tensor`.
at::Tensor CutToSlot(const Slot& slot, const at::Tensor& whole);

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_MODULE_WALK_H_
