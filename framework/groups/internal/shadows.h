// The copies that a backend works on, in the place of a caller's CPU tensors.

#ifndef LOCKSTEP_GROUPS_INTERNAL_SHADOWS_H_
#define LOCKSTEP_GROUPS_INTERNAL_SHADOWS_H_

#include <map>
#include <optional>
#include <vector>

#include "ATen/core/ivalue.h"
#include "lockstep/check/internal/rank/in_flight_call.h"
#include "lockstep/groups/internal/request.h"

namespace lockstep::internal::inline groups {

// The addresses of a tensor's elements, on any device, or nothing if it has
// none. A sparse tensor is known by the address of its TensorImpl, as a backend
// replaces its elements.
std::optional<Region> RegionOf(const at::Tensor& tensor);

class Shadows {
 public:
  // Returns the buffers of `uses`, and replaces each tensor that can have a
  // shadow. The shadows are still to be filled.
  std::vector<Buffer> Replace(const std::vector<Use>& uses);

  // For a call that has succeeded and handed over its outputs. Tells autograd
  // of the backend's writes that it would have heard of, and frees the copies.
  // The backend's work then refers to the caller's memory, as it would have
  // without the checker.
  void Release() const;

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

  // By the address of `memory`'s StorageImpl.
  std::map<const void*, Pair> pairs_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_SHADOWS_H_
