// Shadows are the copies of a caller's CPU tensors that the backend works on.

#ifndef LOCKSTEP_GROUPS_INTERNAL_SHADOWS_H_
#define LOCKSTEP_GROUPS_INTERNAL_SHADOWS_H_

#include <map>
#include <optional>
#include <vector>

#include "ATen/core/ivalue.h"
#include "lockstep/check/internal/rank/in_flight_call.h"
#include "lockstep/groups/internal/request.h"

namespace lockstep::internal::inline groups {

// Returns the memory of a tensor's elements, on any device, or nullopt if it
// has none. A sparse tensor is identified by the address of its TensorImpl,
// because a backend replaces its elements.
std::optional<Region> RegionOf(const at::Tensor& tensor);

// The shadows of one call.
class Shadows {
 public:
  // Returns the buffers of `uses`, and replaces each tensor that can have a
  // shadow. InFlightCall::Start() copies the elements into the shadows.
  std::vector<Buffer> Replace(const std::vector<Use>& uses);

  // Frees the copies, after the call has succeeded and its outputs were copied
  // back. It bumps the version of each tensor that autograd would have seen the
  // backend write to. The backend's work then refers to the caller's memory, as
  // it would have without the checker.
  void Release() const;

  // Turns the shadows in a backend's result, and views of them, into the
  // caller's tensors.
  at::Tensor Restore(const at::Tensor& tensor) const;
  c10::IValue Restore(const c10::IValue& value) const;

 private:
  struct Pair {
    at::Tensor own;
    at::Tensor shadow;
    // The shadow's original storage, even if the backend gives it another.
    c10::Storage memory;
  };

  // By the address of `memory`'s StorageImpl.
  std::map<const void*, Pair> pairs_;
};

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_SHADOWS_H_
