// A registry, one for each process, of what cannot be seen from a parameter
// itself: the unit that owns it, and the layers that use it through a tie
// without having it registered. It is thread-safe, and keeps nothing alive.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_OWNERSHIP_H_
#define LOCKSTEP_PARALLEL_INTERNAL_OWNERSHIP_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace lockstep::internal::inline parallel {

class Unit;

// Does not keep the tensor alive, but no other tensor gets its address.
using WeakTensor =
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct ParameterOwner {
  std::shared_ptr<Unit> unit;  // Null if no unit owns the parameter.
  size_t index = 0;            // The parameter's index in that unit.
};

void SetOwner(const at::Tensor& parameter, const ParameterOwner& owner,
              bool sharded);
// Throws c10::Error for a sharded parameter whose unit is gone, because its
// piece would be mistaken for the whole.
ParameterOwner OwnerOf(const at::Tensor& parameter);

struct Tie {
  at::Tensor source;
  // Both names are paths from the root that TieWeights() was given.
  std::string source_name;
  std::string member_name;
  // The layer that has the member, and the member's name in it. The pointer may
  // dangle, so it is only compared.
  const torch::nn::Module* layer = nullptr;
  std::string key;
};

// Records a tie. `layer` is empty if the layer is still being constructed.
void NoteTie(Tie tie, std::weak_ptr<const torch::nn::Module> layer);
// Returns all ties except those whose source or layer is known to be gone.
std::vector<Tie> AllTies();

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_OWNERSHIP_H_
