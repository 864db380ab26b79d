// Wraps a backend that your own code has created in Lockstep's checker. The
// groups from Group() and NewGroup() are already wrapped.
//
//   auto backend = lockstep::Checked(
//       c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size,
//       options), "tensor parallel", {0, 2});
//
// This needs no GoogleTest, so it can stay in the code under test.

#ifndef LOCKSTEP_GROUPS_CHECKED_H_
#define LOCKSTEP_GROUPS_CHECKED_H_

#include <string>
#include <vector>

// IWYU pragma: begin_exports
#include "lockstep/check/scopes.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"
// IWYU pragma: end_exports

namespace lockstep {

// Returns a backend that checks each call and passes it on to `backend`.
// Returns `backend` itself outside a test's ranks, when the checker is off, and
// if it is already checked.
//
// `global_ranks` are the members' world ranks, in the backend's order. An empty
// list means the whole world. Every member must call Checked() with the same
// name and ranks, or the test fails with an error. The call does not block.
//
// In a test, throws std::invalid_argument if the ranks do not fit the backend.
c10::intrusive_ptr<c10d::Backend> Checked(
    c10::intrusive_ptr<c10d::Backend> backend, const std::string& name,
    std::vector<int> global_ranks = {});

// Returns the real backend inside a checked one, for example for a downcast.
// Calls on it are not checked. Any other backend is returned unchanged.
c10::intrusive_ptr<c10d::Backend> Unwrap(
    const c10::intrusive_ptr<c10d::Backend>& backend);

}  // namespace lockstep

#endif  // LOCKSTEP_GROUPS_CHECKED_H_
