// What an injected fault does to a call.

#ifndef LOCKSTEP_GROUPS_INTERNAL_INJECTED_H_
#define LOCKSTEP_GROUPS_INTERNAL_INJECTED_H_

#include <cstdint>
#include <exception>
#include <string_view>

#include "lockstep/groups/internal/request.h"
#include "torch/csrc/distributed/c10d/Work.hpp"

namespace lockstep::internal::inline groups {

// The error of a call that a test makes fail.
std::exception_ptr InjectedError(std::string_view op);

// Returns a work that has already failed with `error`.
c10::intrusive_ptr<c10d::Work> FailedWork(const std::exception_ptr& error);

// The tensor that Fault::Corrupt() acts on, or null if the call has none.
const Use* PayloadOf(const Request& request);

// Flips a high bit of the element that `seed` picks.
void FlipABit(const at::Tensor& tensor, uint64_t seed);

}  // namespace lockstep::internal::inline groups

#endif  // LOCKSTEP_GROUPS_INTERNAL_INJECTED_H_
