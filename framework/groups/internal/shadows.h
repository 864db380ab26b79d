// The copies that a backend works on, in the place of a caller's CPU tensors.

#ifndef LOCKSTEP_GROUPS_INTERNAL_SHADOWS_H_
#define LOCKSTEP_GROUPS_INTERNAL_SHADOWS_H_

#include <vector>

#include "ATen/core/Tensor.h"
#include "ATen/core/ivalue.h"
#include "lockstep/check/flight.h"
#include "lockstep/groups/internal/request.h"

namespace lockstep::internal {

class Shadows {
 public:
  // Replaces each tensor in `uses` that can have a shadow. The shadows are
  // still to be filled, and the buffers must not outlive this object.
  std::vector<Buffer> Replace(const std::vector<Use>& uses);

  // Tells autograd of those writes of the backend that it would have heard of.
  void PassOnVersions() const;

  // Turns the shadows in a backend's result, and views of them, into the
  // caller's tensors.
  at::Tensor Restore(const at::Tensor& tensor) const;
  c10::IValue Restore(const c10::IValue& value) const;

 private:
  struct Pair {
    at::Tensor own;
    at::Tensor shadow;
    c10::Storage memory;  // The shadow's, whatever a backend does to that.
  };

  std::vector<Pair> pairs_;
};

}  // namespace lockstep::internal

#endif  // LOCKSTEP_GROUPS_INTERNAL_SHADOWS_H_
