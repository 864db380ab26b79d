// Reads and changes the whole parameters of a model that has units of
// "lockstep/parallel/sharded.h".
//
// `root` is any module: a unit, one that holds units, one within a unit, or a
// plain one. Names are those of the plain model, without the units' wrappers.
//
// Every rank of the units' groups must make these calls, and each blocks for at
// most a group's timeout. Within a summon, an Apply(), a unit's forward or a
// backward they throw c10::Error ("expected to be in states") before they
// change or send anything.

#ifndef LOCKSTEP_PARALLEL_SHARDED_ACCESS_H_
#define LOCKSTEP_PARALLEL_SHARDED_ACCESS_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/parallel/tensor_types.h"
#include "torch/nn/module.h"

namespace lockstep {

namespace internal::inline parallel {
class SummonedUnit;
}  // namespace internal::inline parallel

struct SummonOptions {
  // Whether units within the outermost ones of `root` are gathered too.
  bool recurse = true;
  // Whether changes outlast the summon. Each rank keeps its own piece of them.
  bool writeback = true;
  // Only rank 0 of each unit's group gets the whole. Turn `writeback` off.
  bool rank0_only = false;
  // Whether the whole parameters are moved to the CPU.
  bool offload_to_cpu = false;
  // Whether the gradients are gathered too. Otherwise they stay pieces.
  bool with_grads = false;
};

// While it lives, the parameters are whole and in their own shapes. No unit
// that it has gathered may run a forward or a backward.
//
//   {
//     const lockstep::SummonFullParams summon(*net);
//     torch::save(net, path);
//   }
//
// The destructor reshards, without a collective. If an exception ends the
// scope, changes to the units' parameters are dropped. They are also dropped if
// a parameter was given another shape, and then the destructor throws.
class [[nodiscard]] SummonFullParams {
 public:
  [[nodiscard]] explicit SummonFullParams(torch::nn::Module& root,
                                          const SummonOptions& options = {});
  SummonFullParams(const SummonFullParams&) = delete;
  SummonFullParams& operator=(const SummonFullParams&) = delete;
  ~SummonFullParams() noexcept(false);

 private:
  std::vector<std::unique_ptr<internal::SummonedUnit>> units_;
  const bool writeback_;
  const int exceptions_;
};

// Calls `function` as Module::apply() does on the plain model: on each module,
// then on its children. It gathers only the units on the path to that module,
// and keeps the changes, which must be the same on all ranks. LibTorch's own
// Module::apply() sees only the pieces.
void Apply(torch::nn::Module& root,
           const std::function<void(torch::nn::Module&)>& function);
void Apply(torch::nn::Module& root,
           const std::function<void(const std::string& name,
                                    torch::nn::Module&)>& function);

// Returns whole copies of the parameters and buffers, on the CPU, on every
// rank. Buffers are the rank's own. A tied tensor is there once, under its
// first name.
ModelState GatherState(const torch::nn::Module& root);

// Gives the model these values, which must be the same on all ranks. Throws,
// and changes nothing, unless the names and shapes are the model's. Sends
// nothing.
void SetState(torch::nn::Module& root, const ModelState& state);

// As torch::nn::utils::clip_grad_norm_() on the plain model: scales the
// gradients so that their norm, over all shards, is at most `max_norm`. Returns
// the norm that they had, which is the same on all ranks. `norm_type` may be
// infinity. Throws if `root` has units and a trainable parameter outside them.
double ClipGradNorm(torch::nn::Module& root, double max_norm,
                    double norm_type = 2);

}  // namespace lockstep

#endif  // LOCKSTEP_PARALLEL_SHARDED_ACCESS_H_
