// What cannot be seen from a parameter itself: the unit that has cut it, and
// the layers that use it without having it registered. Thread-safe, and keeps
// nothing alive.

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
  std::shared_ptr<Unit> unit;  // Null if there is none.
  size_t index = 0;            // Of the parameter in it.
};

void SetOwner(const at::Tensor& parameter, const ParameterOwner& owner,
              bool sharded);
// Throws c10::Error for a piece whose unit is gone: it would pass for a whole.
ParameterOwner OwnerOf(const at::Tensor& parameter);

struct Tie {
  at::Tensor source;
  std::string source_name;  // Both from the root that TieWeights() was given.
  std::string member_name;
  // The layer that has the member, only to be compared, and its name there.
  const torch::nn::Module* layer = nullptr;
  std::string key;
};

// `layer` is empty while that is still being constructed.
void NoteTie(Tie tie, std::weak_ptr<const torch::nn::Module> layer);
// Without those whose source or layer is known to be gone.
std::vector<Tie> AllTies();

}  // namespace lockstep::internal::inline parallel

#endif  // LOCKSTEP_PARALLEL_INTERNAL_OWNERSHIP_H_
