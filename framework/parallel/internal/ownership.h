// What cannot be seen from a parameter itself: the unit that has cut it, and
// the layers that use it without having it registered. Thread-safe, and keeps
// nothing alive.

#ifndef LOCKSTEP_PARALLEL_INTERNAL_OWNERSHIP_H_
#define LOCKSTEP_PARALLEL_INTERNAL_OWNERSHIP_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace lockstep::internal {

class Unit;

struct Owner {
  std::shared_ptr<Unit> unit;  // Null if there is none.
  size_t index = 0;            // Of the parameter in it.
};

void SetOwner(const at::Tensor& parameter, const Owner& owner);
Owner OwnerOf(const at::Tensor& parameter);

struct Tie {
  std::string member_name;
  std::string source_name;
  // The layer that has the member; only to be compared.
  const torch::nn::Module* layer = nullptr;
  // Unset if the layer was still being constructed.
  std::optional<std::weak_ptr<const torch::nn::Module>> life;
};

void NoteTie(const at::Tensor& source, Tie tie);
// Without those whose layer is known to be gone.
std::vector<Tie> TiesTo(const at::Tensor& source);

}  // namespace lockstep::internal

#endif  // LOCKSTEP_PARALLEL_INTERNAL_OWNERSHIP_H_
