// A model as it would be without its units' wrappers.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_MODULE_WALK_H_
#define LOCKSTEP_PARALLEL_INTERNAL_MODULE_WALK_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/parallel/internal/shard_layout.h"
#include "torch/nn/module.h"

namespace lockstep::internal {

class Unit;

// "encoder" and "weight" give "encoder.weight".
std::string JoinPath(std::string_view path, std::string_view name);

struct Place {
  std::string path;  // As in the plain model. Empty for the root.
  torch::nn::Module* module;
  std::shared_ptr<Unit> unit;  // The one right around it, if there is one.
  int depth;
};

enum class Depth { kAll, kOutsideUnits };

// The modules, in the order of LibTorch's Module::apply().
std::vector<Place> Walk(const torch::nn::Module& root,
                        Depth depth = Depth::kAll);

// The units that have a parameter or a module of `root`, outer ones first. With
// `recurse` off, only those that lie in no other of them.
std::vector<std::shared_ptr<Unit>> UnitsOf(const torch::nn::Module& root,
                                           bool recurse = true);

// Those of them that lie around `root`, and have one of its parameters.
std::vector<std::shared_ptr<Unit>> UnitsAround(const torch::nn::Module& root);

// Unit::RequireAtRest() for all of UnitsOf(root).
void RequireAtRest(const torch::nn::Module& root, std::string_view action);

// A parameter or a buffer.
struct Slot {
  std::string name;
  at::Tensor tensor;
  bool is_buffer = false;
  std::vector<int64_t> shape;  // Of the whole.
  Span held;                   // Which of its elements `tensor` has.
  // Set if `tensor` is one rank's piece, of this unit.
  std::shared_ptr<Unit> cut_by;
};

// Each tensor once, under its first name.
std::vector<Slot> SlotsOf(const torch::nn::Module& root);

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

}  // namespace lockstep::internal

#endif  // LOCKSTEP_PARALLEL_INTERNAL_MODULE_WALK_H_
